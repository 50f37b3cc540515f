"""`Method.load` and `Method.colour`."""

import threading
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import pytest

from distlbp import DistlbpError
from distlbp.codes import Lbp
from distlbp.methods import Method, make_method


def network_class():
    class Network(Method):
        name = "network"
        side: int = 8

        def load(self):
            return threading.Lock()  # A new object each time, which cannot be pickled.

        def extract(self, learnt, faces):
            raise NotImplementedError

    return Network


def test_threads_copies_and_scorings_share_one_load():
    method = network_class()()
    with ThreadPoolExecutor(8) as threads:
        results = list(threads.map(lambda _: method.loaded, range(32)))
    results.append(cloudpickle.loads(cloudpickle.dumps(method)).loaded)
    results.append(make_method(method, {"scoring": "lpp"}).loaded)
    assert all(each is results[0] for each in results)


def test_other_parameters_and_other_classes_load_apart():
    network = network_class()
    assert network().loaded is not network(side=4).loaded
    assert network().loaded is not network_class()().loaded


def test_a_mistake_in_load_is_named():
    class Broken(network_class()):
        def load(self):
            return self.misspelt

    with pytest.raises(DistlbpError, match=r"failed to load.*misspelt"):
        _ = Broken().loaded


def test_colour_comes_from_the_method_or_its_code():
    class InColour(network_class()):
        colour = True

    class ColourCode(Lbp):
        colour = True

    grey = make_method("lbp-chi2")
    assert InColour().colour is True
    assert grey.colour is False
    assert grey.model_copy(update={"code": ColourCode()}).colour is True
