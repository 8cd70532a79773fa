class UsageError(Exception):
    """A command cannot do what was asked. Its text is all that the user needs to see."""
