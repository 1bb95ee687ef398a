"""Serves with a draft head in this process, and keeps what the drafter computed in each round."""

from dataclasses import dataclass, field
from unittest.mock import patch

from srt.managers.worker.requests import Request
from srt.sampling.params import SamplingParams
from srt.speculative.drafters.model.levels import LevelPasses
from srt.speculative.tree import Tree
from support.ci_register import TEST_DEVICE
from support.in_process import InProcess, draft_args, tree_args
from support.tiny_models import write_model

VOCAB_SIZE = 16  # so few that even a random head is often right


def write_target(folder, **config):
    """Deep enough for EAGLE-3's three layers to differ."""
    return write_model(folder, **{"vocab_size": VOCAB_SIZE, "num_hidden_layers": 8, **config})


def request(prompt, tokens=8, **sampling):
    """Sampled, since a random model's greedy text soon repeats itself."""
    return prompt, SamplingParams(max_new_tokens=tokens, seed=3, **sampling)


@dataclass
class Proposal:
    token_ids: list  # of each request, up to its root
    logits: list = field(default_factory=list)  # of each depth, [requests * leaves, vocabulary]
    tree: Tree = None
    outcomes: list = field(default_factory=list)  # of each request

    def paths(self, request=0):
        """For each column of the tree, the drafts that lead to it and its own."""
        tokens, parents = self.tree.indices[:2, request].tolist()
        paths = [()]
        for token, parent in zip(tokens[1:], parents[1:], strict=True):
            paths.append((*paths[parent], token))
        return paths

    def expanded(self, request):
        """The paths whose children were drafted, in the drafter's order."""
        return [*dict.fromkeys(path[:-1] for path in self.paths(request) if path)]

    def rejected(self, request):
        """The paths that were verified and not accepted."""
        outcome, paths = self.outcomes[request], [()]
        for token, parent in zip(outcome.tree.token_ids[1:], outcome.tree.parents[1:], strict=True):
            paths.append((*paths[parent], token))
        return [path for node, path in enumerate(paths) if node and node not in outcome.path]


class WatchedHead(InProcess):
    def __init__(self, target, head, shape=(3, 2, 11), **settings):
        exact = {"dtype": "float32", "speculative_draft_model_quantization": "unquant"}
        draft = draft_args(head, "EAGLE") | tree_args(*shape)
        if TEST_DEVICE != "cpu":  # a graph's passes cannot be watched
            settings["disable_cuda_graph"] = True
        super().__init__(target, max_total_tokens=1024, **(exact | draft | settings))
        self.proposals = []
        model = self.worker.step_runner.speculation.drafters[0].model
        expand, forward, observe = model.expand, model.runner.forward, model.observe

        def watched_forward(batch):
            output = forward(batch)
            if self.proposals and self.proposals[-1].tree is None and len(batch.output_rows):
                self.proposals[-1].logits.append(output.logits.to("cpu", copy=True))
            return output

        def watched_expand(jobs, *rest):
            self.proposals.append(Proposal([list(job.request.token_ids) for job in jobs]))
            with (
                patch.object(Request, "is_sampled", False),  # the references add no noise
                patch.object(LevelPasses, "recorded", return_value=None),  # a tape has no `forward`
                patch.object(Tree, "merged", autospec=True, side_effect=Tree.merged) as merged,
            ):
                expansion = expand(jobs, *rest)
            self.proposals[-1].tree = merged.call_args.args[0]
            return expansion

        def watched_observe(outcomes, logits):
            if self.proposals and not self.proposals[-1].outcomes:
                self.proposals[-1].outcomes = [*outcomes.values()]
            observe(outcomes, logits)

        model.expand, model.runner.forward = watched_expand, watched_forward
        model.observe = watched_observe
