"""core.AsyncLoad for a machine without a GPU, where both ends of a transfer are host memory."""

from paddle import Tensor

from .._paddle_private import share_data


class FinishedTask:
    def is_completed(self) -> bool:
        return True

    def wait(self) -> None:
        """The copy was done before this task existed."""

    cpu_wait = cuda_wait = synchronize = wait


class BlockingLoad:
    def offload(self, destination: Tensor, source: Tensor) -> FinishedTask:
        share_data(source.detach().clone(), destination)
        return FinishedTask()

    reload = offload

    def offload_with_offset(
        self, destination: Tensor, source: Tensor, to_offset: int, from_offset: int, size: int
    ) -> FinishedTask:
        destination.detach()[to_offset : to_offset + size] = source[
            from_offset : from_offset + size
        ]
        return FinishedTask()
