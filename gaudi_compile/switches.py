"""Switches for the package's own tests and benchmarks. They are not public."""

# Fill all padding with NaN and huge integers after every op. Results must not move.
poison_padding = False

# Off, the CPU target runs the plain op bodies, as it does where there is no C++ compiler.
generate_cpu_code = True
