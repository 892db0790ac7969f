"""The command line, the profiler, the doctor, the demo and the benchmarks."""
