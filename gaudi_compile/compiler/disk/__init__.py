"""What ``cache_dir`` keeps from one process to the next. docs/cache.md is the manual."""
