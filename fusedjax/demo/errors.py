"""The one kind of failure that the demo reports without a traceback."""


class DemoError(Exception):
    """Something that the user can put right. The message says what, and how."""
