"""The checks of onnxruntime that `doctor` runs."""

from repvit_deploy.backends.conv_probe import create_conv_model, verify_conv_output
from repvit_deploy.backends.cuda import driver
from repvit_deploy.backends.cuda.gpu_info import find_gpu, is_jetson
from repvit_deploy.backends.installation import find_package_version, format_commands
from repvit_deploy.backends.onnxruntime.backend import UNINSTALL_COMMAND
from repvit_deploy.core.errors import UserError, summarize_error
from repvit_deploy.core.installation import get_project_path


def check_cpu_provider() -> str:
    if find_package_version("onnxruntime") and find_package_version("onnxruntime-gpu"):
        fix = format_commands(UNINSTALL_COMMAND, f"pip install {get_project_path()}")
        raise UserError(f"onnxruntime and onnxruntime-gpu overwrite each other. {fix}")
    import onnxruntime

    from repvit_deploy.backends.onnxruntime.runner import OrtRunner

    verify_conv_output(OrtRunner(create_conv_model()))
    return onnxruntime.__version__


def check_cuda_provider(torch_cuda_version: int | None) -> str:
    from repvit_deploy.backends.onnxruntime import cuda_provider

    if problem := driver.find_gpu_problem():
        raise UserError(f"ONNX files run on the CPU, because {problem}")
    ort_cuda_version = cuda_provider.get_ort_cuda_version()
    gpu = find_gpu()
    if torch_cuda_version is None and gpu and not is_jetson() and not cuda_provider.has_cuda_provider():
        fix = cuda_provider.format_reinstall_fix(gpu.max_cuda_version)
        raise UserError(f"ONNX files run on the CPU, because this onnxruntime is a CPU build. {fix}")
    try:
        if problem := cuda_provider.find_cuda_provider_problem():
            raise UserError(f"ONNX files run on the CPU, because {problem}")
        from repvit_deploy.backends.onnxruntime.cuda_runner import OrtCudaRunner  # needs the extra `tools`

        verify_conv_output(OrtCudaRunner(create_conv_model()))
    except Exception as error:
        if torch_cuda_version is None or (problem and ort_cuda_version == torch_cuda_version):
            raise
        # torch and onnxruntime share cuDNN, so they need the same CUDA major version.
        fix = cuda_provider.format_reinstall_fix(torch_cuda_version)
        if ort_cuda_version is None:
            cause = "This onnxruntime is a CPU build"
        elif ort_cuda_version != torch_cuda_version:
            cause = f"onnxruntime is built for CUDA {ort_cuda_version}, and torch for CUDA {torch_cuda_version}"
        else:
            cause = f"A conv fails on it ({summarize_error(error)})"
        raise UserError(f"{cause}. {fix}") from error
    return f"CUDA {ort_cuda_version}; a conv runs"
