"""Equations as an ONNX graph. `file.py` is the way in."""
