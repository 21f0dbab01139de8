from typing import Any

Best = Scores = Any


def stored(*a: Any) -> Any:
    return None
