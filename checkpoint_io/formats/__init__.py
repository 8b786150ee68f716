"""The file formats, each as a reader."""
