"""The training loops that sessions.py debugs. Both have the same markers and functions to stop in."""

from support.training import NOTES_TRACER

MARKERS = ["@inner", "@hook", "@work", "@first", "@second", "@third", "@last"]
FUNCTIONS = ["hook", "work"]

# Threads, forks, generators and caught exceptions, with no torch.
PLAIN = f"""
import faulthandler, json, multiprocessing, signal, threading
faulthandler.register(signal.SIGUSR1)
{NOTES_TRACER}
def numbers(count):
    for number in range(count):
        yield number  # @inner

def hook():
    raise KeyError("caught")  # @hook

def work(results):
    results.append(sum(numbers(3)))  # @work

def step(number):
    total = sum(numbers(20))  # @first
    try:
        hook()
    except KeyError:
        total += 1  # @second
    text = json.dumps([total], default=str)  # @third
    results = []
    thread = threading.Thread(target=work, args=[results])
    thread.start()
    thread.join()  # @last
    if number % 2 == 0:
        worker = multiprocessing.get_context("fork").Process(target=work, args=[[]])
        worker.start()
        worker.join()
        assert worker.exitcode == 0
    assert (text, results) == ("[191]", [3])
    look(number)
train(step)
"""
# Each rank notes every loss, which a run with no debugger must repeat bit for bit.
ZERO = f"""
import faulthandler, signal, deepspeed, torch
faulthandler.register(signal.SIGUSR1)
{NOTES_TRACER}
class Model(torch.nn.Sequential):
    def forward(self, inputs):
        return super().forward(inputs)  # @inner

def hook(gradient):
    return gradient  # @hook

def work(loss):
    with open(f"losses{{rank}}", "a") as file:
        print(loss.item().hex(), file=file)  # @work

def step(number):
    loss = engine(torch.randn(2, 8)).square().mean()  # @first
    loss.register_hook(hook)
    engine.backward(loss)  # @second
    engine.step()  # @third
    if rank == 0:
        torch.rand(1)  # @last
    work(loss)
    look(number)

torch.manual_seed(rank)
model = Model(torch.nn.Linear(8, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
config = dict(train_batch_size=4, zero_optimization=dict(stage=3), zero_allow_untested_optimizer=True)
optimizer = torch.optim.Adam(model.parameters())
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
train(step)
"""
