"""Traces recurrent layers in the forms that ONNX and LiteRT support."""
