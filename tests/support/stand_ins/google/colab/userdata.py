import os

from google.colab import account, errors, note


class NotebookAccessError(errors.Error):
    pass


class SecretNotFoundError(errors.Error):
    pass


class TimeoutException(errors.Error):
    pass


_KERNEL = int(os.environ.setdefault("STAND_IN_KERNEL", str(os.getpid())))


def get(key):
    if os.getpid() != _KERNEL:  # the answer comes over the kernel's own socket
        raise AttributeError("'NoneType' object has no attribute 'kernel'")
    note("secret", key)
    state = account()
    if state.get("tab_is_closed"):
        raise TimeoutException(key)
    if key not in state.get("secrets", {}):
        raise SecretNotFoundError(key)
    if key in state.get("withheld", []):
        raise NotebookAccessError(key)
    return state["secrets"][key]
