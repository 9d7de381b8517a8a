"""GRPO the slow, obvious way: transformers' own processor and forward pass, one sequence at a time.

It shares no code with the product, except for the wording of the system message.
"""

import copy

import torch
from PIL import Image
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor

from pj.case import SYSTEM_MESSAGES


def auto_class(config):
    return AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM


def load(folder, dtype=torch.float32):
    model = auto_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder, dtype=dtype)
    return model, AutoProcessor.from_pretrained(folder)


def in_tower(name):
    return any(word in name for word in ("vis", "connector", "projector", "image_newline"))


def scaled(model, factor, but_the_tower=False):
    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        parameter.data *= 1 if but_the_tower and in_tower(name) else factor
    return model


def encode(processor, case):
    """The processor's inputs for a case with three responses."""
    text = f"[Question]\n{case.question}"
    for number, response in enumerate(case.responses, 1):
        text += f"\n\n[Assistant {number}'s Answer]\n{response}"
    content = [{"type": "image"}] * len(case.images) + [
        {"type": "text", "text": f"\n\n{text}" if case.images else text}
    ]
    content = content if hasattr(processor, "image_processor") else text
    messages = [{"role": "system", "content": SYSTEM_MESSAGES["rank"]}, {"role": "user", "content": content}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    images = {"images": [Image.open(path) for path in case.images]} if case.images else {}
    return processor(text=[prompt.removesuffix("<think>\n") + "<think>\n"], **images, return_tensors="pt")


def logprobs(model, inputs, tokens, temperature=1.0):
    return distributions(model, inputs, tokens, temperature)[range(len(tokens)), tokens]


def distributions(model, inputs, tokens, temperature):
    inputs = {key: torch.as_tensor(value).to(model.device) for key, value in inputs.items()}
    zeros = torch.zeros(1, len(tokens), dtype=torch.long, device=model.device)
    true_ids = torch.cat([inputs["input_ids"], zeros.new_tensor([tokens])], dim=1)
    for key, tail in [("input_ids", zeros), ("attention_mask", zeros + 1), ("mm_token_type_ids", zeros)]:
        if key in inputs:
            inputs[key] = torch.cat([inputs[key], tail], dim=1)
    model.model.rope_deltas = None  # Qwen would carry the last image prompt's offset over to a text-only one
    # transformers would crash on a sampled image token, so only the embedding gets to see the response.
    with model.get_input_embeddings().register_forward_pre_hook(lambda *_: true_ids):
        logits = model(**inputs, use_cache=False, logits_to_keep=len(tokens) + 1).logits[0, :-1].float()
    return (logits / temperature).log_softmax(-1)


@torch.no_grad()
def expected_scores(model, processor, case, text):
    """The mean at each <answer> after the thinking, for a tokenizer that writes 10 as two tokens.

    Where the judge didn't write a 1, nothing shows what would follow one, so it counts as the nearer of 1 and 10.
    """
    tokenizer = processor.tokenizer
    tokens = tokenizer.encode(text, add_special_tokens=False)
    chances = distributions(model, encode(processor, case), tokens, 1.0).exp()
    digits = [tokenizer.convert_tokens_to_ids(str(digit)) for digit in range(10)]
    means = []
    for i, token in enumerate(tokens):
        before = tokenizer.decode(tokens[:i])
        if "</think>" in before and before.endswith("<answer>") and token in digits:
            one, *others = chances[i, digits[1:]].tolist()
            weights = dict(enumerate(others, 2))
            if token == digits[1]:
                weights |= {10: one * chances[i + 1, digits[0]], 1: one * (1 - chances[i + 1, digits].sum())}
            else:
                weights[10 if digits.index(token) > 5 else 1] = one
            means.append(float(sum(score * weight for score, weight in weights.items()) / sum(weights.values())))
    return means


def token_loss(new, old, ref, advantage, kl_coef):
    ratio = torch.exp(new - old)
    loss = -torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)
    if advantage < 0:
        loss = loss.clamp(max=3 * -advantage)
    kl = (torch.exp(ref - new) - (ref - new) - 1).clamp(-10, 10)
    return loss + kl_coef * kl, kl, ratio


def update(policy, old, ref_model, sequences, temperature, kl_coef):
    """Loss, KL, ratios and gradients of one update on (inputs, tokens, advantage) sequences."""
    policy.zero_grad()
    parts = []
    for inputs, tokens, advantage in sequences:
        with torch.no_grad():
            fixed = [logprobs(model, inputs, tokens, temperature) for model in (old, ref_model)]
        parts.append(token_loss(logprobs(policy, inputs, tokens, temperature), *fixed, advantage, kl_coef))
    loss, kl, ratios = (torch.cat(column) for column in zip(*parts, strict=True))
    loss.mean().backward()
    gradients = {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in policy.named_parameters()}
    return loss.mean().item(), kl.mean().item(), ratios.detach(), gradients


def relative_error(ours, theirs):
    """Between two {name: tensor}, taken as one vector each."""
    assert ours.keys() == theirs.keys()
    difference = sum((ours[name].double() - theirs[name].double()).square().sum() for name in theirs)
    return (difference / sum(tensor.double().square().sum() for tensor in theirs.values())).sqrt().item()
