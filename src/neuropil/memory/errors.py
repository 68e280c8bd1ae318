"""What goes wrong with workspaces."""


class ScopeError(RuntimeError):
    """An array or a workspace was used outside its cycle."""


class WorkspaceFull(MemoryError):
    """An array does not fit in a workspace that may not spill."""
