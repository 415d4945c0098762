"""The ``dump_dir`` option: each graph after each pass, its programs, the report and a page."""

from gaudi_compile.report.dump.writer import FORMAT_VERSION, finish, start, write

__all__ = ["FORMAT_VERSION", "finish", "start", "write"]
