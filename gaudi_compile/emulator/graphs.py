"""HPU graphs: a capture records device ops with their addresses, and a replay reruns them."""

import itertools
import weakref

import torch

from gaudi_compile.emulator import counting, machine, native

_ids = itertools.count()


class HPUGraph:
    """Inputs are refreshed by copying into the captured tensors; outputs are overwritten."""

    def __init__(self) -> None:
        self._id = next(_ids)
        self._stream: torch.Stream | None = None  # set while capturing
        self._captured = False
        weakref.finalize(self, native.library().forget, self._id)

    def capture_begin(self, dry_run: bool = False) -> None:
        if not machine.current().lazy:
            raise RuntimeError("HPU graphs exist only in lazy mode: emulator.install(lazy=True)")
        if dry_run:
            raise NotImplementedError("the emulator has no dry_run capture")
        if native.library().capturing():
            raise RuntimeError("only one HPUGraph can be capturing at a time")
        if self._captured:
            raise RuntimeError("this HPUGraph already holds a capture; reset() it first")
        self._stream = torch.accelerator.current_stream()
        native.library().begin_capture()

    def capture_end(self) -> None:
        if self._stream is None or not native.library().capturing():
            raise RuntimeError("capture_end() without capture_begin() on this thread")
        began_on, self._stream = self._stream, None
        native.library().end_capture(self._id)
        if began_on != torch.accelerator.current_stream():
            raise RuntimeError("a capture must end on the stream on which it began")
        self._captured = True
        counting.tally("captures")

    def replay(self, asynchronous: bool = False) -> None:
        if not self._captured:
            raise RuntimeError("this HPUGraph holds no finished capture")
        torch.ops.hpu_emulator.replay(self._id)
        counting.tally("replays")

    def reset(self) -> None:
        native.library().forget(self._id)
        self._captured = False
