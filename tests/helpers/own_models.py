"""Language models written the way that people write their own, and a reference that needs no hooks."""

from collections import namedtuple

import numpy as np
import plain
import torch
from torch import nn

VOCABULARY, WIDTH, BLOCKS, CONTEXT = 50, 16, 5, 24
BlockOutput = namedtuple("BlockOutput", "state penalty")


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.out(nn.functional.scaled_dot_product_attention(*self.qkv(x)[:, None].chunk(3, -1), is_causal=True))[
            :, 0
        ]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(WIDTH), Attention(), nn.LayerNorm(WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH), nn.Dropout(0.2))

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class GPT(nn.Module):
    """`skip` names a block to leave out, which is the tests' reference."""

    block = Block

    def __init__(self, seed=0, blocks=BLOCKS):
        super().__init__()
        torch.manual_seed(seed)
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(self.block() for _ in range(blocks))
        self.norm, self.head, self.skip = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY), None

    def embed(self, ids):
        return self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))

    def body(self, x):
        for index, block in enumerate(self.layers):
            x = x if index == self.skip else block(x)
        return x

    def forward(self, ids):
        return self.head(self.norm(self.body(self.embed(ids))))


class NanoGPT(GPT):
    def forward(self, ids, targets=None):
        x = self.norm(self.body(self.embed(ids)))
        if targets is None:
            return self.head(x[:, [-1]]), None
        return (logits := self.head(x)), nn.functional.cross_entropy(logits.view(-1, VOCABULARY), targets.view(-1))


class DictOfBlocks(GPT):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleDict({str(index): block for index, block in enumerate(self.layers)})

    def body(self, x):
        for name, block in self.layers.items():
            x = x if int(name) == self.skip else block(x=x)
        return x


class TiedAndCapped(GPT):
    def forward(self, ids):
        logits = nn.functional.linear(self.norm(self.body(self.embed(ids))), self.tokens.weight)
        return torch.zeros(()), 5 * torch.tanh(logits / 5)


class UNet(GPT):
    weight = 0.5

    def body(self, x):
        outputs = []
        for index, block in enumerate(self.layers):
            x = x + self.weight * outputs[1] if index == 4 else x
            outputs.append(x := x if index == self.skip else block(x))
        return x


class UntrainedUNet(UNet):
    weight = 1e-4  # too little for any numerical check to see


class SkipAsArgument(GPT):
    class block(Block):
        def forward(self, x, earlier):
            return super().forward(x) + 1e-4 * earlier

    def body(self, x):
        outputs = [x]
        for index, block in enumerate(self.layers):
            outputs.append(x := x if index == self.skip else block(x, outputs[index // 2]))
        return x


class StateBesideResidual(GPT):
    class block(Block):
        def forward(self, x, memory):
            x = super().forward(x) + 0.3 * memory
            return x, x.tanh()

    def body(self, x):
        memory = torch.zeros_like(x)
        for index, block in enumerate(self.layers):
            output, memory = block(x, memory)
            x = x if index == self.skip else output
        return x


class ValueResidual(GPT):
    """Every block mixes in values from the first, too little for any numerical check to see."""

    class block(Block):
        def forward(self, x, first):
            first = x.tanh() if first is None else first
            return super().forward(x) + 1e-4 * first, first

    def body(self, x):
        first = None
        for index, block in enumerate(self.layers):
            x, first = (x, first) if index == self.skip else block(x, first)
        return x


class NamedOutputs(GPT):
    class block(Block):
        def forward(self, x):
            return BlockOutput(super().forward(x), x.mean())

    def body(self, x):
        for index, block in enumerate(self.layers):
            x = x if index == self.skip else block(x).state
        return x


class FusedResidual(GPT):
    class block(Block):
        def forward(self, hidden, residual=None):
            residual = hidden if residual is None else hidden + residual
            return super().forward(residual) - residual, residual

    def body(self, x):
        residual = None
        for index, block in enumerate(self.layers):
            x, residual = (x, residual) if index == self.skip else block(x, residual)
        return x + residual


class InPlace(GPT):
    class block(Block):
        def forward(self, x):
            x += self.attn(self.norm1(x))
            x += self.mlp(self.norm2(x))
            return x


class PositionsFirst(GPT):
    class block(Block):
        def forward(self, x):
            return super().forward(x.transpose(0, 1)).transpose(0, 1)

    def body(self, x):
        return super().body(x.transpose(0, 1)).transpose(0, 1)


class EmbeddingReachesTheHead(GPT):
    def body(self, x):
        return super().body(x) + 0.5 * x


class BareUpdates(GPT):
    class block(Block):
        def forward(self, x):
            return self.mlp(self.norm2(x))

    def body(self, x):
        for block in self.layers:
            x = x + block(x)
        return x


class NeedsAutocast(GPT):
    """Float32 weights, with a kernel that takes only half precision, as flash attention does."""

    class block(Block):
        def forward(self, x):
            if self.attn.qkv(x).dtype == torch.float32:
                raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
            return super().forward(x)


class OneWindowOnly(GPT):
    def body(self, x):
        assert len(x) == 1
        return super().body(x)


def tokens(windows=3, seed=0):
    return torch.randint(VOCABULARY, (windows, CONTEXT + 1), generator=torch.Generator().manual_seed(seed))


@torch.no_grad()
def expected(model, ids, forward=None):
    """Each metric's [block, window], from the model's own `skip`."""
    was_training, logits = model.training, {}
    for model.skip in (*range(1, BLOCKS - 1), None):
        logits[model.skip] = (forward or model.eval())(ids[:, :-1].contiguous()).double().numpy()
    model.train(was_training)
    intact = logits.pop(None)
    windows = [
        [plain.metrics(*x) for x in zip(intact, own, ids[:, 1:].numpy(), strict=True)] for own in logits.values()
    ]
    return {name: np.array([[x[name].mean() for x in own] for own in windows]) for name in windows[0][0]}


def assert_matches(profile, reference):
    assert reference["kl"].min() > 1e-4, "the bypass must matter, or anything would pass"
    for name, values in reference.items():
        np.testing.assert_allclose(profile.per_window(name), values, rtol=1e-4, atol=1e-6, err_msg=name)


def train_step(model, optimizer, ids):
    logits = model(ids[:, :-1])
    nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()


def drifted(model, steps, seed=0):
    """Move the weights as so many steps of one training would, each at random."""
    generator = torch.Generator().manual_seed(seed)
    for _ in range(steps):
        for weight in model.parameters():
            weight.data += 0.02 * torch.randn(weight.shape, generator=generator)
    return model
