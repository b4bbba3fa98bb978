"""Which stored run a monitor continues, tried on tiny models that really train."""

import copy
from functools import cache

import pytest
import torch
from databases import execute
from own_models import GPT, tokens
from tiny import query

from bbp import Monitor
from bbp.live import monitoring

STREAM = torch.tensor(list("".join(f"{a} + {b} = {a + b}. " for a in range(30) for b in range(30)).encode()))


@cache
def trained(seed, data, rate, step):
    """The model, optimizer and generator at a step. Tests go through the same few trainings again and again."""
    if step == 0:
        model = GPT(seed)
        return model, torch.optim.AdamW(model.parameters(), lr=rate), torch.Generator().manual_seed(data)
    earlier = 10 * ((step - 1) // 10)
    return train(*copy.deepcopy(trained(seed, data, rate, earlier)), step - earlier)


def train(model, optimizer, generator, steps):
    windows = (STREAM % model.tokens.num_embeddings).unfold(0, 17, 1)
    for _ in range(steps):
        ids = windows[torch.randint(len(windows), (4,), generator=generator)]
        torch.nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer, generator


class Training:
    def __init__(self, seed=0, data=0, rate=3e-3):
        self.recipe = seed, data, rate
        self.model, self.step = GPT(seed), 0
        self.own = None  # its state, once it has left its recipe

    def change_data(self):
        self.own = *copy.deepcopy(trained(*self.recipe, self.step))[:2], torch.Generator().manual_seed(7)

    def to(self, step):
        state = train(*self.own, step - self.step) if self.own else trained(*self.recipe, step)
        self.model.load_state_dict(state[0].state_dict())
        self.step = step
        return self

    def record(self, *steps, monitor=None):
        monitor = monitor or Monitor(tokens())
        for step in steps:
            monitor.record(self.to(step).model, step)
        return self


def stored(db="bbp.db"):
    runs = {}
    for name, step in query("SELECT DISTINCT trajectory, step FROM profiles ORDER BY 1, 2", db=db):
        runs.setdefault(name, []).append(step)
    return runs


@pytest.mark.parametrize("steps", [(0, 20, 40), (20, 40), (10, 20)])
@pytest.mark.parametrize("other", [{"seed": 1}, {"data": 1}, {"rate": 6e-3}], ids=str)
def test_another_training_is_kept_apart(other, steps):
    Training().record(0, 20, 40)
    before = query("SELECT * FROM window_counts")
    Training(**other).record(*steps)
    assert stored() == {"training": [0, 20, 40], "training-2": list(steps)}
    assert query("SELECT * FROM window_counts WHERE trajectory = 'training'") == before


@pytest.mark.parametrize("rate", [2e-3, 3.6e-3])
def test_a_sweep_of_learning_rates_is_no_resume(rate):
    Training().record(0, 20, 40, 60)
    Training(rate=rate).record(40, 80)
    assert stored() == {"training": [0, 20, 40, 60], "training-2": [40, 80]}


def test_a_resume_from_before_the_first_record_goes_on():
    Training().record(10, 20)
    resumed, monitor = Training().to(5), Monitor(tokens())
    monitor.start(resumed.model, 5)
    resumed.record(10, 20, 30, monitor=monitor)
    assert stored() == {"training": [10, 20, 30]}


def test_another_seed_is_kept_apart_even_if_it_records_only_later():
    Training().record(0, 20)
    Training(seed=1).record(40, 60)
    assert stored() == {"training": [0, 20], "training-2": [40, 60]}


@pytest.mark.parametrize(("says_start", "same_data"), [(True, False), (False, True), (False, False)])
@pytest.mark.parametrize(("before", "saved"), [((0, 20, 40, 60), 20), ((0, 20, 40), 40), ((20, 40), 30), ((0,), 10)])
def test_a_resumed_training_goes_on(before, saved, says_start, same_data):
    Training().record(*before)
    resumed, monitor = Training().to(saved), Monitor(tokens())
    if not same_data:
        resumed.change_data()
    if says_start:
        monitor.start(resumed.model, saved)
    resumed.record(*(step for step in (20, 40, 60, 80) if step > saved), monitor=monitor)
    assert stored() == {"training": sorted({*before, 20, 40, 60, 80})}


def test_each_of_two_trainings_resumes_into_its_own_records():
    first, second = Training().record(0, 20), Training(data=1).record(0, 20)
    second.record(40), first.record(40, 60)
    assert stored() == {"training": [0, 20, 40, 60], "training-2": [0, 20, 40]}


def test_two_processes_that_start_alike_part_when_they_differ():
    one, other = (Training(), Monitor(tokens())), (Training(data=1), Monitor(tokens()))
    for (training, monitor), step in ((one, 0), (other, 0), (one, 20), (other, 30), (one, 40), (other, 60)):
        monitoring._written_here.clear()  # each has a process of its own
        training.record(step, monitor=monitor)
    assert stored() == {"training": [0, 20, 40], "training-2": [0, 30, 60]}


def test_monitors_of_two_texts_share_a_run_at_any_intervals():
    training, often, seldom = Training(), Monitor(tokens()), Monitor(tokens(seed=1), domain="other")
    for step in range(0, 61, 10):
        for monitor in (often, seldom) if step % 20 == 0 else (often,):
            training.record(step, monitor=monitor)
    assert query("SELECT DISTINCT trajectory FROM profiles") == [("training",)]


def test_records_of_an_earlier_release_are_continued_but_not_displaced():
    training = Training().record(0, 20)
    execute("UPDATE checkpoints SET weight_sample = NULL")
    Training(seed=1).record(20)
    training.record(40)
    assert stored() == {"training": [0, 20, 40], "training-2": [20]}


def test_a_resume_may_record_its_first_step_again_beside_records_of_an_earlier_release():
    Training().record(0, 20, 40)
    execute("UPDATE checkpoints SET weight_sample = NULL")
    resumed, monitor = Training().to(20), Monitor(tokens())
    monitor.start(resumed.model, 20)
    resumed.record(20, 40, 60, monitor=monitor)
    assert stored() == {"training": [0, 20, 40, 60]}


def test_stats_names_the_failure_if_that_is_all_there_is(bbp):
    model = GPT(0)
    model.tokens.weight.data[:] = torch.nan
    Monitor(tokens()).record(model, 5)
    assert "not finite" in bbp("stats", fails=True).stderr


def test_a_run_that_diverged_is_not_healthy_until_it_is_resumed_from_before(bbp):
    monitor = Monitor(tokens())
    training = Training().record(0, 20, monitor=monitor)
    broken = copy.deepcopy(training.model)
    broken.tokens.weight.data[:] = torch.nan
    assert "not finite" in monitor.record(broken, 40).error
    assert "No. The model overflows or gives NaN at step40" in " ".join(bbp("stats").stdout.split())
    training.record(40)
    assert "not finite" not in bbp("stats").output
    assert stored() == {"training": [0, 20, 40]}
    assert query("SELECT count(*) FROM failures", db="bbp.abandoned.db") == [(1,)]
