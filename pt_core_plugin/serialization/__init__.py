"""The saved format, its migrations, and export to ONNX."""
