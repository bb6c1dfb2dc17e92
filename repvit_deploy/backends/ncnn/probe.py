"""Load and run the NCNN model in the directory `argv[1]`. This is a separate process, because NCNN can crash."""

import os
import sys
from pathlib import Path

import numpy as np

from repvit_deploy.backends.ncnn.model_directory import open_model_directory
from repvit_deploy.backends.ncnn.runner import NcnnRunner
from repvit_deploy.core.errors import UserError

if __name__ == "__main__":
    directory = Path(sys.argv[1])
    images = np.zeros(open_model_directory(directory).input_shape, np.float32)
    try:
        NcnnRunner(directory, thread_count=1)(images)
    except UserError as error:
        sys.exit(str(error).replace(f"{directory}{os.sep}", ""))  # the directory is temporary
