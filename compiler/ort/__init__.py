"""ONNX Runtime's Python interface, so that `import onnxc as ort` works."""
