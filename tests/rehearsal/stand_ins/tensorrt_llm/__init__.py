"""Stands in for TensorRT-LLM, as far as MLPerf's harness uses it before it needs an engine."""

__version__ = "0.18.0.dev2025021800"
