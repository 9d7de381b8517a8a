"""Train a judge with GRPO.

    python train.py configs/tiny.py --lr=3e-4
    torchrun --nproc_per_node 8 train.py configs/qwen3_4b.py

Each step samples a group of verdicts for every prompt, rewards them, and moves the policy towards those that beat
their group. Every rank samples its own share of the prompts, and trains on an equal share of the work.
docs/method.md follows one step from the equations to the functions.

Where this departs from the paper's released code (docs/paper.md has the rest, and the reasons):
- the reward checks the thinking and the range of the scores, as the paper describes;
- the loss is a mean over a whole update's tokens, not over each micro-batch's;
- a group's prompt and images are computed once per pass, not once per sample. The result is the same.
"""

import json
import os
import sys
from functools import partial
from statistics import fmean

from pj.config import Config, from_command_line
from pj.errors import short_errors

if __name__ == "__main__":  # before the slow imports, so that --help and a mistake are answered at once
    with short_errors():
        command_line = from_command_line()

import torch
from torch.optim import AdamW

from pj import clock, devices, grpo, ranks
from pj.balance import micro_batches
from pj.dataset import Dataset, load_dataset
from pj.engines import choose_engine, start_engine
from pj.features import FeatureCache
from pj.lock import claim
from pj.messages import read_system_messages
from pj.model import Policy
from pj.optimizer import clip_and_step, make_optimizer, tokens_per_rank
from pj.packing import Group
from pj.plan import plan_for_dry_run, plan_for_run, require_gpu
from pj.prompt import Codec
from pj.rollout import describe, prepare, sample_groups, validate
from pj.run import Run
from pj.sampling import Sampling
from pj.seeds import seed_for
from pj.sharding import Reference, load_policy, load_reference
from pj.warmup import warm_up
from pj.watchdog import watch
from pj.weights import SMALL_FILES, StoredWeights, model_folder


def train(config: Config) -> None:
    run, features = Run(config), FeatureCache()
    codec, data, start = gather_inputs(config, run, features)
    policy = load_policy(start, config)
    reference = load_reference(start, policy, config)
    optimizer = make_optimizer(policy, config.lr, config.offload_optimizer)
    run.restore(policy, optimizer)

    max_length = config.max_prompt_tokens + config.max_response_tokens
    placement = (config.engine_memory, config.tensor_parallel)
    engine = start_engine(config.engine, start, codec, max_length, data.max_images, *placement, will_sync=True)
    engine.sleep()  # so that a run finds out now, not after its first rollout, that sleep and sync work
    engine.sync(policy.full_weights())
    sampling = Sampling(config.max_response_tokens, config.temperature, config.top_p, config.top_k)
    encode_images = partial(features.attach, policy)  # a frozen tower sees each image once in the whole run
    validation = partial(validate, engine, codec, data.validation, config, encode_images)

    with run.saving_when_stopped():
        run.close_step(validation)  # step 0, or one whose validation was interrupted
        for step in range(run.step + 1, data.steps + 1):
            clock.start()

            # Turn this rank's share of the step's cases into tokens and pixels.
            cases = data.cases_for(step)
            slots, mine = ranks.my_share(range(len(cases))), ranks.my_share(cases)
            prompts = prepare(codec, mine)
            clock.lap("prepare")
            encode_images(prompts)
            clock.lap("vision")

            # Sample a group of verdicts for each, and reward them.
            seeds = [[seed_for(config.seed, step, slot, i) for i in range(config.group_size)] for slot in slots]
            groups = sample_groups(engine, codec, mine, prompts, seeds, sampling, config)

            # A sample is good or bad only next to the others of its group.
            for group in groups:
                rewards = torch.tensor([sample.reward for sample in group.samples], dtype=torch.float64)
                for sample, advantage in zip(group.samples, grpo.advantages(rewards).tolist(), strict=True):
                    sample.advantage = advantage
            rollouts, metrics = describe(step, slots, cases, groups, codec, config)
            clock.lap("reward")

            # Learn from them in several updates, while the engine lends its memory. Then hand it the new weights.
            updates: list[list[Group]] = [[] for _ in range(config.prompts_per_step // config.prompts_per_update)]
            for slot, group in zip(slots, groups, strict=True):
                updates[slot // config.prompts_per_update].append(group)
            engine.sleep()
            clock.lap("sync")
            anchor = reference if step > 1 else None  # until it has moved, the policy is its own reference
            metrics |= learn(policy, anchor, optimizer, updates, config)
            engine.sync(policy.full_weights())
            clock.lap("sync")

            run.record(step, metrics | clock.report(), rollouts)
            run.close_step(validation)
    run.finish(codec, start)


def learn(
    policy: Policy, reference: Reference | None, optimizer: AdamW, updates: list[list[Group]], config: Config
) -> dict[str, float]:
    """One optimizer update for each list of groups."""
    token_counts = [tokens_per_rank(groups) for groups in updates]
    if not config.kl_coef:  # then a group of equal rewards has no gradient. One stays, to measure the engine's gap
        updates = [[g for g in groups if any(s.advantage for s in g.samples)] or groups[:1] for groups in updates]
    batches = [micro_batches(groups, config.micro_batch_tokens) for groups in updates]
    clock.lap("pack")

    # Ratios are taken against the policy that sampled. The first update still runs it, so only the others need a pass.
    with torch.no_grad():
        before_the_step = {batch: policy(batch) for update in batches[1:] for batch in update}
        clock.lap("old")
        # The KL term is taken against the reference: the policy as it was when the run began.
        at_the_start = {batch: reference(batch) for update in batches for batch in update} if reference else {}
        clock.lap("reference")

    losses, kls, gaps, grad_norms = [], [], [], []
    for update, tokens in zip(batches, token_counts, strict=True):
        for batch in update:
            new = policy(batch)  # log-probs, [N] for N response tokens
            old = before_the_step.get(batch, new.detach())
            ref = at_the_start.get(batch, old)
            kl = grpo.kl_penalty(new.tempered, ref.tempered).sum() / tokens
            loss = grpo.policy_loss(new.tempered, old.tempered, batch.advantages).sum() / tokens + config.kl_coef * kl
            loss.backward()
            losses.append(loss.detach())
            kls.append(kl.detach())
            gaps.append((old.raw - batch.engine_logprobs).abs())
        grad_norms.append(clip_and_step(optimizer))
    clock.lap("update")

    return {
        "loss": ranks.mean(torch.stack(losses).sum()) / len(updates),
        "kl": ranks.mean(torch.stack(kls).sum()) / len(updates) if config.kl_coef else 0.0,
        "grad_norm": fmean(grad_norms),
        "engine_gap": ranks.mean(torch.cat(gaps)),
    }


def gather_inputs(config: Config, run: Run, features: FeatureCache) -> tuple[Codec, Dataset, StoredWeights]:
    """The weights come last: all that can be refused without them is refused before they are fetched."""
    engine = choose_engine(config.engine)
    ranks.say(f"engine: {engine} | ranks: {ranks.world_size()} | {devices.device().type}, {devices.compute_dtype()}")
    if config.prepare:
        config.prepare(config)
        ranks.barrier()
    folder = model_folder(config.model, SMALL_FILES)
    ranks.say(plan_for_run(config, folder, engine))
    codec = Codec(folder, read_system_messages(config.prompts), config.max_pixels)
    data = load_dataset(config, codec)
    codec.remember_system_messages(data.train)

    start = StoredWeights(config.model, [config.base_adapter] if config.base_adapter else [])
    run.begin(data, codec.system_messages, start)
    if config.warmup_steps and not run.warmed_up.exists():
        run.logs.add_skipped(warm_up(start, run.warmed_up, codec, config, features))
    return codec, data, StoredWeights(run.warmed_up) if config.warmup_steps else start


def main(config: Config, dry_run: bool) -> None:
    with short_errors():
        if not dry_run:
            require_gpu(config)
            with devices.process_group(), watch(), claim(config.out_dir):
                train(config)
        elif int(os.environ.get("RANK", 0)) == 0:
            print(json.dumps(config.to_json(), indent=2), flush=True)
            print(plan_for_dry_run(config), file=sys.stderr)


if __name__ == "__main__":
    main(*command_line)
