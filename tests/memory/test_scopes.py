"""Nesting, and the checks on arrays that outlive their cycle."""

import copy
import pickle
import sys

import numpy as np
import pytest

from neuropil import memory
from neuropil.memory import ScopeError, Workspace

USES = {
    "add": lambda a: a + 1,
    "reflected": lambda a: np.ones(3) * a,
    "in place": lambda a: a.__iadd__(1),
    "out": lambda a: np.add(np.ones((2, 3)), 1, out=a),
    "read": lambda a: a[0, 0],
    "write": lambda a: a.__setitem__(0, 1),
    "sum": lambda a: a.sum(),
    "argmax": lambda a: a.argmax(),
    "tolist": lambda a: a.tolist(),
    "astype": lambda a: a.astype(int),
    "transpose": lambda a: a.T,
    "iterate": lambda a: list(a),
    "concatenate": lambda a: np.concatenate([a, a]),
    "matmul": lambda a: a @ np.ones(3),
    "norm": lambda a: np.linalg.norm(a),
    "text": str,
    "pickle": lambda a: pickle.loads(pickle.dumps(a)),
    "deepcopy": copy.deepcopy,
    "detach": memory.detach,
    "leverage": memory.leverage,
}
VIEWS = {
    "slice": lambda a: a[1:, ::2],
    "row": lambda a: next(iter(a)),
    "reshape": lambda a: a.reshape(6),
    "transpose": lambda a: a.T,
    "view": lambda a: a.view(np.int32),
    "function": lambda a: np.moveaxis(a, 0, 1),
    "split": lambda a: np.split(a, 2)[1],
    "in place": lambda a: a.__imul__(2),
}


@pytest.mark.parametrize("use", USES.values(), ids=USES)
def test_an_array_works_in_its_cycle_and_in_no_other(use):
    plain = np.arange(6, dtype=np.float32).reshape(2, 3)
    workspace = Workspace("w", initial_size=1024)
    with workspace:
        array = workspace.copy(plain)
        np.testing.assert_equal(use(array), use(plain))
    with pytest.raises(ScopeError):
        use(array)
    with workspace, pytest.raises(ScopeError):
        use(array)


@pytest.mark.parametrize("view_of", VIEWS.values(), ids=VIEWS)
def test_a_view_ends_with_its_array(view_of):
    with Workspace("w") as workspace:
        view = view_of(workspace.zeros((2, 3)))
        assert memory.is_attached(view)
    with pytest.raises(ScopeError):
        view + 1


def test_what_is_computed_is_ordinary():
    with Workspace("w") as workspace:
        array = workspace.zeros(4)
        results = [array + 0, array.copy(), array[[0, 1]], np.sort(array), memory.detach(array)]
    assert {type(result) for result in results} == {np.ndarray}
    assert not any(memory.is_attached(result) or result.any() for result in results)


def test_the_error_names_workspace_line_and_remedy():
    with Workspace("scratch") as workspace:
        array, line = workspace.zeros(4), sys._getframe().f_lineno
    with pytest.raises(ScopeError, match=rf"test_scopes.py:{line}\b.*'scratch'.*detach"):
        array + 1
    assert "expired" in repr(array) and array.shape == (4,)


def test_entering_again_resets_nothing():
    outer, inner = Workspace("outer", initial_size=1024), Workspace("inner")
    with outer:
        array = outer.copy(np.ones(4, np.float32))
        with inner, outer:
            assert (memory.current(), outer.generation, outer.offset) == (outer, 1, 16)
            later = outer.zeros(4)
        assert (array + later).sum() == 4


def test_an_outer_array_works_in_an_inner_cycle():
    with Workspace("outer") as outer:
        array = outer.copy([1.0, 2.0])
        with Workspace("inner") as inner:
            array += inner.copy([1.0, 1.0])
        assert array.tolist() == [2, 3]


def test_leveraged_and_detached_copies_outlive_the_inner_cycle():
    with Workspace("outer") as outer:
        with Workspace("middle"):
            with Workspace("inner") as inner:
                array = inner.copy([1.0, 2.0])
                enclosing, detached = memory.leverage(array), memory.detach(array)
                named = [memory.leverage(array, to=outer), memory.leverage(array, to="outer")]
                with pytest.raises(ScopeError, match="'elsewhere'"):
                    memory.leverage(array, to="elsewhere")
            assert enclosing.sum() == 3
        with pytest.raises(ScopeError, match="'middle'"):
            enclosing.sum()
        assert [kept.sum() for kept in named] == [3, 3]
        outermost = memory.leverage(named[0])
    assert detached.sum() == outermost.sum() == 3


def test_borrow_and_scope_out_are_undone_on_exit():
    with Workspace("outer") as outer, Workspace("inner") as inner:
        with outer.borrow():
            assert memory.current() is outer
        assert memory.current() is inner
        with memory.scope_out():
            assert memory.current() is None
        assert memory.current() is inner
    with pytest.raises(ScopeError, match="borrow"), outer.borrow():
        pass


def test_an_exception_ends_the_cycle():
    with Workspace("outer") as outer:
        with pytest.raises(KeyError), Workspace("inner") as inner:
            array = inner.zeros(4)
            raise KeyError
        assert memory.current() is outer
        with pytest.raises(ScopeError):
            array.sum()
    assert memory.current() is None
