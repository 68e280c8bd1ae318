"""The native code that is the same for every net: threads, and the runner of plans."""
