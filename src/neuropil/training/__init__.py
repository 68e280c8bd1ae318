"""Training: updates, the loop over epochs, callbacks and resumable snapshots."""
