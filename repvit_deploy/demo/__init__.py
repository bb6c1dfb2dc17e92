"""A small detector, trained on generated images, as an example input for the commands."""
