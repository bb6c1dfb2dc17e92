"""Loading exported files and running them on images."""
