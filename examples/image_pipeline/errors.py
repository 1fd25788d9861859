"""The one kind of failure that the demo reports."""


class DemoError(Exception):
    """Something that the user can act on. Its message is one line."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.splitlines()).strip())
