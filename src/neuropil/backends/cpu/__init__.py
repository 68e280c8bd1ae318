"""Native code for the host processor, through LLVM."""
