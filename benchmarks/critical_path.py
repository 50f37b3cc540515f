"""A stage's total work, and its critical path: the time it would take with a worker for each task.

Both come from one real run. The driver is one chain of work. A task starts once the driver has
submitted it and its dependencies have ended, and the driver waits for it where it fetches the
result. So whatever the driver does between the two overlaps with the task.

Times are processor times, which other programs on the machine do not stretch. Nothing here
imports distlbp, so that the release can be measured too.
"""

import inspect
import threading
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from itertools import chain
from unittest import mock

from dask.utils import key_split
from distributed import Future, SchedulerPlugin, WorkerPlugin, futures_of

DRIVER = "driver"
#: How the threads of Dask's profiler and of `peak_memory` end their names. They are no one's work.
_SAMPLERS = ("Profile", "(watch)")


@dataclass
class Profile:
    """Seconds, but for the number of tasks."""

    #: The tasks and the driver together.
    work: float = 0
    critical_path: float = 0
    driver: float = 0
    #: The event loop of the client and of a scheduler in its process. It runs beside the tasks
    #: and ticks while idle, so it is part of neither the work nor the path.
    scheduler: float = 0
    tasks: int = 0
    #: The critical path, by the name of its tasks or "driver".
    path: Counter = field(default_factory=Counter)

    @property
    def parallelism(self):
        return self.work / self.critical_path


@dataclass(frozen=True)
class Ran:
    seconds: float
    dependencies: tuple
    ended: float


@dataclass(frozen=True)
class Event:
    """What the driver did at a moment, after `spent` seconds of its own work."""

    moment: float
    spent: float
    submitted: tuple = ()
    fetched: tuple = ()


def longest_path(tasks, events):
    """The seconds of each kind of work on the longest chain. The last event ends the stage."""
    paths, driver, spent = {}, Counter(), 0
    needed = {key for task in tasks.values() for key in task.dependencies}
    needed.update(chain.from_iterable(event.fetched for event in events))
    # A task that is run for its effect may have been awaited by whatever follows its end.
    effects = sorted(tasks.keys() - needed, key=lambda key: -tasks[key].ended)

    def path_to(key):
        if key in tasks and key not in paths:
            before = max([driver, *map(path_to, tasks[key].dependencies)], key=Counter.total)
            paths[key] = before + Counter({key_split(key): tasks[key].seconds})
        return paths.get(key, Counter())

    for event in events:
        driver, spent = driver + Counter({DRIVER: event.spent - spent}), event.spent
        awaited = list(event.fetched)
        while effects and tasks[effects[-1]].ended <= event.moment:
            awaited.append(effects.pop())
        driver = max([driver, *map(path_to, awaited)], key=Counter.total)
        for key in event.submitted:
            path_to(key)
    return max([driver, *paths.values()], key=Counter.total)


class _TaskStream(SchedulerPlugin):
    name = "critical-path"

    def start(self, scheduler):
        self.scheduler, self.ran = scheduler, {}

    def transition(self, key, start, finish, *_, startstops=(), **__):
        if (start, finish) == ("processing", "memory"):
            spans = [span for span in startstops if span["action"] == "compute"]
            seconds = sum(span["stop"] - span["start"] for span in spans)
            seconds += self.ran[key].seconds if key in self.ran else 0
            dependencies = tuple(each.key for each in self.scheduler.tasks[key].dependencies)
            self.ran[key] = Ran(seconds, dependencies, time.time())


def _tasks_that_ran(dask_scheduler):
    return list(dask_scheduler.plugins[_TaskStream.name].ran.items())


class _ProcessorTime(WorkerPlugin):
    """Makes each span of the task stream as long as its thread's processor time."""

    name = "critical-path"

    def setup(self, worker):
        pool = worker.executors["default"]
        submit = pool.submit

        def timed(function, *arguments, **options):
            start = time.thread_time()
            outcome = function(*arguments, **options)
            outcome["stop"] = outcome["start"] + time.thread_time() - start
            return outcome

        pool.submit = lambda *arguments, **options: submit(timed, *arguments, **options)

    def teardown(self, worker):
        del worker.executors["default"].submit


class _Driver:
    """Notes the driver's own time whenever it submits tasks or fetches results."""

    def __init__(self, client):
        async def loop_thread():
            return threading.get_ident()

        samplers = [t.ident for t in threading.enumerate() if t.name.endswith(_SAMPLERS)]
        threads = [client.sync(loop_thread), *samplers]
        self._clocks = [time.pthread_getcpuclockid(thread) for thread in threads]
        self._lock, self.events = threading.Lock(), []

    def scheduler_time(self):
        return sum(map(time.clock_gettime, self._clocks))

    def note(self, **futures):
        keys = {kind: tuple(each.key for each in futures_of(of)) for kind, of in futures.items()}
        with self._lock:
            spent = time.process_time() - self.scheduler_time()
            self.events.append(Event(time.time(), spent, **keys))

    def submitting(self, method):
        def submit(*arguments, **options):
            futures = method(*arguments, **options)
            self.note(submitted=futures)
            return futures

        return submit

    def fetching(self, method):
        async def later(futures, pending):
            results = await pending
            self.note(fetched=futures)
            return results

        def fetch(futures, *arguments, **options):
            results = method(futures, *arguments, **options)
            if inspect.isawaitable(results):
                return later(futures, results)
            self.note(fetched=futures)
            return results

        return fetch


@contextmanager
def profiled(client):
    """Yield a `Profile`, which is filled in with the enclosed code's figures when that ends."""
    profile, driver = Profile(), _Driver(client)
    with ExitStack() as stack:
        client.register_plugin(_TaskStream())
        stack.callback(client.unregister_scheduler_plugin, _TaskStream.name)
        client.register_plugin(_ProcessorTime())
        stack.callback(client.unregister_worker_plugin, _ProcessorTime.name)
        watched = [
            (client, name, driver.submitting) for name in ("submit", "map", "get", "compute")
        ]
        watched += [(client, "gather", driver.fetching), (Future, "result", driver.fetching)]
        for owner, name, watch in watched:
            stack.enter_context(mock.patch.object(owner, name, watch(getattr(owner, name))))
        scheduler = driver.scheduler_time()
        driver.note()
        yield profile
        driver.note()
        profile.scheduler = driver.scheduler_time() - scheduler
        tasks = dict(client.run_on_scheduler(_tasks_that_ran))
    first = driver.events[0].spent
    events = [Event(e.moment, e.spent - first, e.submitted, e.fetched) for e in driver.events]
    profile.path = longest_path(tasks, events)
    profile.critical_path = profile.path.total()
    profile.driver, profile.tasks = events[-1].spent, len(tasks)
    profile.work = profile.driver + sum(task.seconds for task in tasks.values())
