"""What happened, as data."""

from gaudi_compile.report.events import GraphReport, Refusal, Report, record

__all__ = ["GraphReport", "Refusal", "Report", "record"]
