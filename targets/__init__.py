"""The machines that onnxc compiles for."""
