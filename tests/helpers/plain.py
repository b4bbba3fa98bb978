"""The tests' own reference: hooks on a model as transformers loads it, and metrics from SciPy."""

import json
from contextlib import ExitStack

import numpy as np
import torch
import transformers
from scipy.special import log_softmax, rel_entr, softmax
from tiny import query


def load(folder, dtype="float32"):
    config = transformers.AutoConfig.from_pretrained(folder)
    capped = getattr(config, "attn_logit_softcapping", None)
    options = {"attn_implementation": "eager"} if capped else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype), **options).eval()


def blocks_of(model):
    lists = [(name, x) for name, x in model.named_modules() if isinstance(x, torch.nn.ModuleList)]
    return next(x for name, x in lists if "vision" not in name)


def first(output):
    return output if torch.is_tensor(output) else output[0]


@torch.no_grad()
def forward(model, ids, edits=None):
    """Logits, each block's (input, output) and the head's input, for one window.

    `edits` maps a block to a function of (h, h+) that gives what is handed on.
    """
    states, normed = [], []

    def hook(block, args, kwargs, output):
        h, h_plus = args[0] if args else kwargs["hidden_states"], first(output)
        handed_on = (edits or {}).get(len(states), lambda h, h_plus: h_plus)(h, h_plus)
        states.append((h[0], handed_on[0]))
        return handed_on if torch.is_tensor(output) else (handed_on, *output[1:])

    with ExitStack() as hooks:
        for block in blocks_of(model):
            hooks.enter_context(block.register_forward_hook(hook, with_kwargs=True))
        hooks.enter_context(
            model.get_output_embeddings().register_forward_pre_hook(lambda _, x: normed.append(x[0][0]))
        )
        logits = model(input_ids=torch.as_tensor(np.array(ids))[None].long(), use_cache=False).logits[0]
    return logits.double().numpy(), states, normed[0]


def bypassing(*blocks):
    return dict.fromkeys(blocks, lambda h, h_plus: h)


def metrics(intact, changed, targets):
    """[position] arrays from float64 logits [position, vocabulary]."""
    rows, p, q = np.arange(len(intact)), softmax(intact, axis=1), softmax(changed, axis=1)
    best, runner_up = np.argsort(-intact, axis=1, kind="stable")[:, :2].T
    margin, log_p = intact[rows, best] - intact[rows, runner_up], log_softmax(intact, axis=1)
    log_ratio = log_p - log_softmax(changed, axis=1)
    return {
        "disagreement": (intact.argmax(1) != changed.argmax(1)).astype(float),
        "kl": (p * log_ratio).sum(1),
        "js": (rel_entr(p, (p + q) / 2) + rel_entr(q, (p + q) / 2)).sum(1) / 2,
        "nll_change": log_ratio[rows, targets],
        "margin_loss": margin - (changed[rows, best] - changed[rows, runner_up]),
        "intact_nll": -log_p[rows, targets],
        "intact_margin": margin,
    }


def rms(x):
    return x.double().square().mean(-1).sqrt().numpy()


def relative(changed, intact):
    return rms(changed.double() - intact.double()) / (rms(intact) + 1e-8)


def stored_windows(domain=None):
    sql = """SELECT token_ids FROM windows JOIN contexts ON id = context_id
        WHERE domain = coalesce(?, domain) ORDER BY window"""
    return [np.frombuffer(ids, "<i4") for (ids,) in query(sql, domain)]


def stored_tokens(checkpoint, intervention, block, window, setting=None, db="bbp.db"):
    [(fields, data)] = query(
        """SELECT fields, data FROM token_values JOIN measurements m ON m.id = measurement_id
        JOIN checkpoints k ON k.id = checkpoint_id
        WHERE k.name = ? AND intervention = ? AND block = ? AND window = ? AND setting IS ?""",
        *(checkpoint, intervention, block, window, setting),
        db=db,
    )
    names = json.loads(fields)
    return dict(zip(names, np.frombuffer(data, "<f4").reshape(len(names), -1), strict=True))


def all_rows(db):
    """Everything measured, in a form that two databases can be compared by."""
    return query(
        """SELECT k.name, intervention, setting, block, window, positions, disagreements, kl, js, nll_change,
            margin_loss, r_nat, data
        FROM measurements m JOIN checkpoints k ON k.id = checkpoint_id LEFT JOIN token_values ON measurement_id = m.id
        ORDER BY 1, 2, 3, 4, 5""",
        db=db,
    )
