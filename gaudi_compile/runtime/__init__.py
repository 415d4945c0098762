"""Each call: pick the buckets, place the inputs, run a program, return results of true size."""
