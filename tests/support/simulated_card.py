"""A simulated T4 or Apple GPU, on which the worker's device code really runs.

Tensors stay CPU tensors, and a mark on a storage says that it is on the card. Such a tensor reports the card as its
device, takes up the card's memory, and raises when it meets a host tensor. Each time the host would have to wait for
the card is counted. Real kernels, cuDNN's workspaces and NCCL are beyond it.
"""

import threading
import traceback
import types
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from nbtrain.core.files import GIB
from nbtrain.worker.profiling.trace import cuda_autocast_rules

Plain = torch._C.TensorBase
HOST = torch.device("cpu")
# These take tensors from both sides, and indices may always come from the host.
BRIDGES = {"copy_", "set_", "_has_compatible_shallow_copy_type"}
INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
TAKE_NO_HOST_SCALARS = {"cat", "stack", "_fused_adamw_"}
READ_BY_THE_HOST = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}
ONE_DTYPE_ONLY = {"native_layer_norm", "native_group_norm"}
# A card adds these up in fp32. Doing so here is also many times faster than a CPU's half precision.
ACCUMULATE_IN_FP32 = {"convolution", "convolution_backward", "mm", "addmm", "bmm"}


class _Thread(threading.local):
    in_kernel = False
    """While an operator computes, its tensors are what they really are."""
    asked = None
    """Whether the call in progress named the card as its device; None if it named none."""
    ambient = False
    """Whether it works on the card, for tensors that torch's own code makes on the way."""

    def set(self, **values):
        return _Override(values)


class _Override:
    """A context that changes the thread's state. It is a class because every operator enters it twice."""

    def __init__(self, values):
        self.values = values

    def __enter__(self):
        state = vars(thread)
        self.before = state.copy()
        state.update(self.values)

    def __exit__(self, *exception):
        state = vars(thread)
        state.clear()
        state.update(self.before)


thread = _Thread()


def storage(tensor):
    """Return a tensor's real storage, which carries the simulation's marks."""
    with torch._C.DisableTorchFunction():
        return Plain.untyped_storage(tensor)


def on_card(tensor):
    """Return whether a tensor counts as being on the card."""
    return not thread.in_kernel and hasattr(storage(tensor), "card")


def tensors_in(*values):
    """Return all tensors in nested lists and dicts, several times as fast as torch's `tree_leaves`."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += tensors_in(*value)
        elif isinstance(value, dict) and value:
            found += tensors_in(*value.values())
    return found


def names_card(device):
    """Return whether a `device` argument means the card."""
    return isinstance(device, int) or torch.device(device).type in ("cuda", "mps")


def returns(value):
    """Return a function that takes any arguments and returns `value`."""
    return lambda *arguments, **options: value


class SimulatedCard:
    """The card's memory, its count of waits, and the patches that make torch report it."""

    def __init__(self, kind="cuda"):
        self.device = torch.device(kind, 0)
        self.total = self.capacity = int(14.56 * GIB)
        """Lower `capacity` for a card that has less room than it reports."""
        self.share = 1.0
        self.live = 0
        self.peak = 0
        self.waits = Counter()
        """The number of waits, by their cause and the file that caused them."""
        self.slow_attention = []
        self.paged = []
        self.unfinished = []
        """Callbacks that finish the asynchronous copies at the next wait."""

    @contextmanager
    def plugged_in(self):
        """Make torch see this card inside a `with` block."""
        patches = [*self._tensor_patches(), *self._driver_patches(), self._accelerator_patch()]
        with ExitStack() as stack:
            for change in (*patches, _Functions(self), _Operators(self)):
                stack.enter_context(change)
            yield

    def place(self, tensor):
        """Mark a tensor as being on the card, or raise if the card has no room for it."""
        memory = storage(tensor)
        if not hasattr(memory, "card"):
            if self.live + memory.nbytes() > min(self.capacity, self.share * self.total):
                raise torch.OutOfMemoryError("CUDA out of memory.")
            memory.card = True
            self._grow(memory.nbytes())
            weakref.finalize(memory, self._grow, -memory.nbytes()).atexit = False
        return tensor

    def wait(self, what):
        """Count one wait for the card, which finishes all asynchronous copies."""
        frames = traceback.walk_stack(None)
        caller = next(frame for frame, _ in frames if not _is_plumbing(frame.f_code.co_filename))
        self.waits[f"{what} in {Path(caller.f_code.co_filename).name}"] += 1
        while self.unfinished:
            self.unfinished.pop()()

    def transfer(self, source, target, non_blocking):
        """Note a copy between host and card."""
        if on_card(target) and non_blocking and self.device.type == "mps":
            # Metal reads the host's memory later, and finds something else there if it has been freed.
            with thread.set(in_kernel=True), torch._C.DisableTorchFunction():
                spoil = weakref.finalize(storage(source), Plain.numpy(target.detach()).fill, 1)
            self.unfinished.append(spoil.detach)
        elif on_card(target) and not non_blocking:
            self.wait("a blocking upload")
        elif on_card(source) and non_blocking and hasattr(storage(target), "pinned"):
            memory = storage(target)
            memory.arriving = True
            self.unfinished.append(lambda: vars(memory).pop("arriving", None))
        elif on_card(source):
            self.wait("a download")

    def _grow(self, size):
        self.live += size
        self.peak = max(self.peak, self.live)

    def _tensor_patches(self):
        def to(tensor, *arguments, copy=False, **options):
            if thread.in_kernel:
                return Plain.to(tensor, *arguments, copy=copy, **options)
            if arguments and isinstance(arguments[0], torch.Tensor):
                arguments = (arguments[0].device, arguments[0].dtype, *arguments[1:])
            elif arguments and type(arguments[0]) is int:
                arguments = (self.device, *arguments[1:])
            options = {name: value for name, value in options.items() if value is not None}
            device, dtype, non_blocking, form = torch._C._nn._parse_to(*arguments, **options)
            there = on_card(tensor) if device is None else names_card(device)
            moves = there != on_card(tensor)
            real = HOST if there else device
            with thread.set(asked=there), torch._C.DisableTorchFunction():
                form = form or torch.preserve_format
                result = Plain.to(tensor, device=real, dtype=dtype, copy=copy or moves, memory_format=form)
            if there:
                self.place(result)  # loaders copy on threads of their own, which no mode watches
            if moves:
                self.transfer(tensor, result, non_blocking)
            return result

        def numpy(tensor, *, force=False):
            if on_card(tensor) and not force:
                raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
            return Plain.numpy(tensor, force=force)

        def tolist(tensor):
            if on_card(tensor):
                self.wait("tolist")
            with torch._C.DisableTorchFunction():
                return Plain.tolist(tensor)

        def backward(loss):
            # torch's own would leave the function mode, which checkpointed blocks need when they run again.
            with thread.set(ambient=on_card(loss)):
                torch.autograd.graph._engine_run_backward(
                    (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
                )

        def grouped(lists, with_indices=False, group=torch._C._group_tensors_by_device_and_dtype):
            return {(one[0][0][0].device, dtype): one for (_, dtype), one in group(lists, with_indices).items()}

        def autocast(context, device_type, *arguments, start=torch.autocast.__init__, **options):
            start(context, "cpu", *arguments, **options)

        yield patch.multiple(
            torch.Tensor,
            to=to,
            cpu=lambda tensor: to(tensor, HOST),
            numpy=numpy,
            tolist=tolist,
            backward=backward,
            device=property(lambda tensor: self.device if on_card(tensor) else storage(tensor).device),
            is_cuda=property(lambda tensor: tensor.device.type == "cuda"),
            is_cpu=property(lambda tensor: tensor.device == HOST),
        )
        yield patch.object(torch._C, "_group_tensors_by_device_and_dtype", grouped)
        yield patch.object(torch.autocast, "__init__", autocast)
        yield cuda_autocast_rules()

    def _driver_patches(self):
        def paged(*shape, dtype, device):
            self.paged.append(shape)
            tensor = torch.zeros(shape, dtype=dtype)
            tensor.is_paged = True
            storage(tensor).managed = True
            return tensor

        driver = {
            "empty_cache": returns(None),
            "synchronize": lambda *_: self.wait("synchronize"),
            "set_per_process_memory_fraction": lambda share, *_: setattr(self, "share", share),
        }
        if self.device.type == "mps":
            yield patch.object(torch.backends.mps, "is_available", returns(True))
            yield patch.multiple(torch.mps, **driver, recommended_max_memory=returns(self.total))
            return
        import bitsandbytes.functional  # before there is a card, for it to load its CPU kernels

        yield patch.multiple(
            bitsandbytes.functional, get_paged=paged, fill=returns(None), prefetch_tensor=returns(None)
        )
        yield patch.object(torch.version, "cuda", "12.8")
        yield patch.multiple(
            torch.cuda,
            **driver,
            is_available=returns(True),
            device_count=returns(1),
            current_device=returns(0),
            set_device=returns(None),
            is_current_stream_capturing=returns(False),
            get_arch_list=returns(["sm_75"]),
            get_device_name=returns("Tesla T4"),
            get_device_capability=returns((7, 5)),
            get_device_properties=returns(types.SimpleNamespace(total_memory=self.total, major=7, minor=5)),
            mem_get_info=lambda *_: (self.total - self.live, self.total),
            memory_allocated=lambda *_: self.live,
            memory_reserved=lambda *_: self.live,
            max_memory_allocated=lambda *_: self.peak,
            reset_peak_memory_stats=lambda *_: setattr(self, "peak", self.live),
        )

    def _accelerator_patch(self):
        """Make `torch.accelerator` answer for this card.

        It goes by how torch was built: a CPU build would find no card, and a CUDA build would call the real driver.
        """
        stream = types.SimpleNamespace(is_capturing=returns(False), synchronize=lambda: self.wait("synchronize"))
        return patch.multiple(
            torch.accelerator,
            is_available=returns(True),
            device_count=returns(1),
            current_accelerator=returns(torch.device(self.device.type)),
            current_device_index=returns(0),
            set_device_index=returns(None),
            current_stream=returns(stream),
            synchronize=lambda *_: self.wait("synchronize"),
            empty_cache=returns(None),
        )


class _Functions(TorchFunctionMode):
    """Sees torch's Python calls, and so the devices that they ask for."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_function__(self, function, kinds, arguments=(), options=None):
        options = dict(options or {})
        if thread.in_kernel or function in (Plain.to, torch._C._nn._parse_to, torch.device):
            return function(*arguments, **options)
        inputs = tensors_in(arguments, options)
        asked = None
        if getattr(function, "__name__", "") == "scaled_dot_product_attention":
            self._note_attention(*inputs[:3])
        if options.get("device") is not None:
            asked = names_card(options["device"])
        if asked:
            if options.get("generator") is not None:
                raise RuntimeError(f"Expected a '{self.card.device.type}' device type for generator but found 'cpu'")
            if function in (torch.tensor, torch.as_tensor):
                return function(*arguments, **options | {"device": None}).to(self.card.device)
            options["device"] = HOST
        pins = options.pop("pin_memory", False)
        with thread.set(asked=asked, ambient=any(map(on_card, inputs))):
            result = function(*arguments, **options)
        if pins:
            storage(result).pinned = True
        return result

    def _note_attention(self, query, key, value):
        """A T4's lean kernel takes neither bf16, nor grouped heads, nor a strided last axis. Metal trains with none."""
        is_lean = (
            self.card.device.type == "cuda"
            and query.dtype != torch.bfloat16
            and query.shape[:2] == key.shape[:2]
            and all(tensor.ndim == 4 and tensor.stride(-1) == 1 for tensor in (query, key, value))
        )
        if on_card(query) and query.requires_grad and not is_lean:
            self.card.slow_attention.append(query.shape[:-1].numel() * key.shape[-2])


class _Operators(TorchDispatchMode):
    """Sees every operator, those of the backward pass too."""

    def __init__(self, card):
        super().__init__()
        self.card = card

    def __torch_dispatch__(self, operator, kinds, arguments=(), options=None):
        options = options or {}
        name = operator.overloadpacket.__name__
        inputs = tensors_in(arguments, options)
        here = [tensor for tensor in inputs if on_card(tensor)]
        if name == "copy_" and len(here) == 1:
            self.card.transfer(arguments[1], arguments[0], any(arguments[2:]) or options.get("non_blocking"))
        elif any(hasattr(storage(tensor), "arriving") for tensor in inputs):
            raise RuntimeError(f"{name} reads host memory that a copy from the card is still writing")
        elif here:
            self._check(operator, name, inputs, len(here) == len(inputs))
        if thread.asked is not None:
            goes_to_card = thread.asked
        elif inputs:
            goes_to_card = bool(here)
        else:
            goes_to_card = thread.ambient
        with thread.set(in_kernel=True):
            if here and name in ACCUMULATE_IN_FP32 and len({tensor.dtype for tensor in inputs}) == 1:
                result = operator(*(one.float() if torch.is_tensor(one) else one for one in arguments), **options)
                result = tree_map_only(torch.Tensor, lambda tensor: tensor.to(inputs[0].dtype), result)
            else:
                result = operator(*arguments, **options)
        if goes_to_card and not (operator._schema.is_mutable or operator.is_view):
            for tensor in tensors_in(result):
                self.card.place(tensor)
        return result

    def _check(self, operator, name, inputs, are_all_here):
        host = []
        if not are_all_here:
            host = [tensor for tensor in inputs if not (on_card(tensor) or hasattr(storage(tensor), "managed"))]
        if host and name not in BRIDGES and not (name in INDEXING and on_card(inputs[0])):
            takes_scalars = name not in TAKE_NO_HOST_SCALARS and operator.namespace == "aten"
            writes_to_host = operator._schema.is_mutable and inputs[0] is host[0]
            if writes_to_host or not takes_scalars or any(tensor.ndim for tensor in host):
                found = f"found at least two devices, {self.card.device} and cpu! (in {name})"
                raise RuntimeError(f"Expected all tensors to be on the same device, but {found}")
        if name in ONE_DTYPE_ONLY and len({tensor.dtype for tensor in inputs}) > 1:
            raise RuntimeError(f"{name} expected one dtype for its input and its weights")
        if name in READ_BY_THE_HOST:
            self.card.wait(name)


def _is_plumbing(file):
    return file == __file__ or "torch" in Path(file).parts
