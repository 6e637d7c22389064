"""Stands in for TensorRT, as far as MLPerf's harness uses it before it needs an engine."""

__version__ = "10.8.0.43"


class Logger:
    VERBOSE, INFO, WARNING, ERROR = range(4)

    def __init__(self, min_severity: int = WARNING) -> None:
        self.min_severity = min_severity
