"""The error that users see."""


class UserError(Exception):
    """Something the user can put right. Its text names the cause and is shown with no traceback."""
