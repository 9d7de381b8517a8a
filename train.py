"""Train a judge with GRPO.

    python train.py configs/tiny.py --lr=3e-4
    torchrun --nproc_per_node 8 train.py configs/qwen3_4b.py

The method is Perception-Judge (Park et al., ICML 2026). A case is an image, a question and three responses whose true
ranking is known by construction: a correct one, one that misreads the image, and one that also reasons badly. The judge
writes a verdict: it thinks, then scores each response. A step samples a group of verdicts per case, rewards them, and
moves the policy towards those that beat their group. The paper trains for one epoch on 3,000 cases, which is 46 steps.

Every rank (one per GPU) runs this same loop, and holds a shard of the policy and an engine to sample with.

The algorithm is this file and seven more, best read in this order:

    pj/rollout.py               cases -> groups of samples, and their rewards
    pj/reward.py                a verdict's text -> a number
    pj/grpo.py                  advantages and losses
    pj/packing.py               groups -> one packed row of tokens, and its attention
    pj/policy.py                a packed row -> log-probs
    pj/fsdp.py                  shard the weights, step the optimizer, gather the weights
    pj/engines/vllm_engine.py   generate, sleep, sync

Numbers in comments are the paper's, which are the config's defaults. docs/paper.md lists where we depart from its code.
"""

import json
import os
import sys
from functools import partial

from pj.config import Config, from_command_line
from pj.runtime.errors import exit_on_user_error

if __name__ == "__main__":  # before the slow imports, so that --help and a mistake are answered at once
    with exit_on_user_error():
        command_line = from_command_line()

import torch
from torch.optim import AdamW

from pj import grpo
from pj.balance import micro_batches, split_by_advantage
from pj.engines import Sampling, start_engine
from pj.fsdp import RefModel, clip_and_step, full_weights, load_policy, load_ref_model, make_optimizer, size_per_rank
from pj.packing import Group
from pj.policy import Policy, PolicyOptions
from pj.rollout import RolloutOptions, Sampler, compute_advantages, compute_rewards
from pj.runtime.devices import process_group, timed
from pj.runtime.storage import lock_folder
from pj.runtime.watchdog import watch
from pj.training.memory import plan_for_dry_run, require_gpu
from pj.training.metrics import UpdateMetrics
from pj.training.run import Run


def train(config: Config) -> None:
    run = Run(config)  # the out_dir: logs, checkpoints, and the step to resume from
    config = config.with_checks()  # on what its own functions return. By default they are those of pj/grpo.py
    # The prompt encoder, the cases of train_data and val_data, and the starting model. A case that can't be read, has
    # no ranking or has a prompt of over 4,096 tokens is skipped, never cut.
    encoder, data, weights = run.load_inputs()

    options = config.subset(PolicyOptions)
    policy = load_policy(weights, options)
    ref_model = load_ref_model(weights, policy, options) if config.kl_coef else None
    optimizer = make_optimizer(policy, config.lr, config.offload_optimizer)  # lr: 7.5e-7
    run.restore(policy, optimizer)

    engine = start_engine(
        config.engine,
        weights,
        encoder,
        max_length=config.max_prompt_tokens + config.max_response_tokens,
        max_images=data.max_images,
        memory=config.engine_memory,
        tensor_parallel=config.tensor_parallel,
        will_sync=True,
        logprob_temperature=config.temperature if config.importance_cap else 1.0,
    )
    engine.sleep()  # so that a run finds out now, not after its first rollout, whether sleep and sync work
    engine.sync(full_weights(policy))

    # 32,768 tokens at most, temperature 1, top-p 0.95, top-k 20.
    sampling = Sampling(config.max_response_tokens, config.temperature, config.top_p, config.top_k, config.stop_loops)
    sampler = Sampler(engine, policy, data.train, sampling, config.subset(RolloutOptions))
    updates_per_step = config.prompts_per_step // config.prompts_per_update  # 64 / 16; Config checks that it divides

    # Steps count from 1. The run logs and saves each once it is validated, or when a signal stops the run.
    with run.saving_when_stopped():
        for step, validation in run.remaining_steps(sampler.validate):
            # Generate: 5 samples for each of the step's 64 cases. This rank gets the groups of its share of the cases.
            # Before step 1 and after every 2nd, the same batch validates the weights. The pool is empty by default.
            rollout = sampler.generate(step, run.pool, validation)
            groups = rollout.groups

            # Reward: does each sample's verdict match its case's true ranking?
            compute_rewards(groups, encoder, config.reward)

            # Advantages: a sample is good or bad only relative to the others of its group.
            compute_advantages(groups, config.advantages, config.orders)

            # Update: one optimizer step per minibatch of 16 groups, in memory that the sleeping engine has freed.
            engine.sleep()
            optimizer.param_groups[0]["lr"] = config.lr * float(config.lr_schedule(step, run.steps))
            minibatches: list[list[Group]] = [[] for _ in range(updates_per_step)]
            for group in groups:
                minibatches[group.index // config.prompts_per_update].append(group)
            ref = ref_model if step > 1 else None  # in step 1 the reference equals the old policy, and needs no pass
            metrics = update_policy(policy, ref, optimizer, minibatches, config)

            # Sync: the engine wakes with the new weights.
            engine.sync(full_weights(policy))
            run.record(step, rollout, metrics)
    run.finish()


@timed("update")
def update_policy(
    policy: Policy, ref_model: RefModel | None, optimizer: AdamW, minibatches: list[list[Group]], config: Config
) -> dict[str, float]:
    """One optimizer step per minibatch, so each sample is trained on once."""
    metrics, sizes = UpdateMetrics(config), [size_per_rank(groups) for groups in minibatches]
    if not config.kl_coef and config.policy_loss is grpo.policy_loss:  # a shortcut, with the same result
        minibatches, without_gradient = split_by_advantage(minibatches)
        metrics.add_untrained(policy, without_gradient)  # groups of equal rewards get one pass, for their entropy
    # Split each minibatch into packed micro-batches that fit in memory. Samples move between ranks to even out the
    # work, but each stays whole and occurs once. A rank that is left with none gets a batch with no response tokens.
    packed = [micro_batches(groups, config.micro_batch_tokens) for groups in minibatches]

    # The old policy is the one before this step. For the first minibatch it is the current one, so that needs no pass.
    with torch.no_grad(), timed("old"):
        old_logprobs = {batch: policy(batch) for batches in packed[1:] for batch in batches}
    with torch.no_grad(), timed("reference"):
        ref_logprobs = {batch: ref_model(batch) for batches in packed for batch in batches} if ref_model else {}

    for batches, (samples, tokens) in zip(packed, sizes, strict=True):
        mean = partial(grpo.mean_loss, config.loss_mean, samples, tokens, config.max_response_tokens)
        for batch in batches:  # gradients accumulate
            new = policy(batch)  # log-probs, [N] for N response tokens
            old = old_logprobs.get(batch, new.detach())
            ref = ref_logprobs.get(batch, old)

            new_by_sample, old_by_sample = new.tempered.split(batch.lengths), old.tempered.split(batch.lengths)
            by_sample = map(config.policy_loss, new_by_sample, old_by_sample, [s.advantage for s in batch.samples])
            pg_losses = torch.cat([new.tempered[:0], *by_sample])  # [N]. The empty start is for a batch with no samples
            if cap := config.importance_cap:  # then the engine's log-probs are at the sampling temperature too
                pg_losses = pg_losses * grpo.importance_weights(old.tempered, batch.engine_logprobs, cap)
            kl = mean(grpo.kl_penalty(new.tempered, ref.tempered), batch.lengths)
            loss = mean(pg_losses, batch.lengths) + config.kl_coef * kl  # kl_coef: 0.01

            metrics.add(batch, new, old, new_by_sample, pg_losses, kl, loss)
            loss.backward()
        metrics.grad_norms.append(clip_and_step(optimizer))
    return metrics.means(optimizer.param_groups[0]["lr"])


def main(config: Config, dry_run: bool) -> None:
    with exit_on_user_error():
        if not dry_run:
            require_gpu(config)
            with process_group(), watch(), lock_folder(config.out_dir):
                train(config)
        elif int(os.environ.get("RANK", 0)) == 0:
            print(json.dumps(config.to_json(), indent=2), flush=True)
            print(plan_for_dry_run(config), file=sys.stderr)


if __name__ == "__main__":
    main(*command_line)
