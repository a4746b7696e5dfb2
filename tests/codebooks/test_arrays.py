"""The process-wide limit on BLAS threads."""

from contextlib import ExitStack

import pytest
from threadpoolctl import ThreadpoolController, threadpool_limits

from codebooks.arrays import limit_blas_threads


def get_blas_thread_counts():
    return {library["num_threads"] for library in ThreadpoolController().select(user_api="blas").info()}


@pytest.fixture
def second_block():
    """An open block of `limit_blas_threads`, which began inside another block that has ended."""
    with threadpool_limits(2), ExitStack() as stack:
        with limit_blas_threads():
            stack.enter_context(limit_blas_threads())
        yield stack


def test_limit_holds_while_an_overlapping_block_is_open(second_block):
    assert get_blas_thread_counts() == {1}


def test_last_overlapping_block_restores_the_thread_count(second_block):
    second_block.close()
    assert get_blas_thread_counts() == {2}
