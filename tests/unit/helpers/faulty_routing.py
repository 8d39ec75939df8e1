"""Routers and alignments with one fault each. Most are public reports in miniature, and name theirs."""

import math

import torch

from pytest_moeperf import Arithmetic, Kernel


class Router(Kernel):
    """It works as a GPU kernel does, with one argmax for each slot."""

    name, operation = "mini.router", "router"
    formats = ("fp32",)
    features = ("sigmoid", "sqrtsoftplus", "selection_bias", "expert_groups", "routed_scale")
    arithmetic = Arithmetic(intermediates="fp32")
    excluded, epsilon = -math.inf, 1e-20

    def __init_subclass__(cls):
        cls.name = f"mini.{cls.__name__}"

    def scores(self, logits, scoring):
        if scoring == "softmax":
            return logits.softmax(1)
        return logits.sigmoid() if scoring == "sigmoid" else logits.exp().log1p().where(logits < 20, logits).sqrt()

    def choice_scores(self, scores, bias):
        return scores if bias is None else scores + bias

    def group_ranks(self, groups, count):
        return groups.topk(count, 2).values.sum(2)

    def choose(self, choice_scores, top_k):
        choice_scores, ids = choice_scores.nan_to_num(-1e30, neginf=-1e35), []
        for _ in range(top_k):
            ids.append(choice_scores.argmax(1, keepdim=True))
            choice_scores = choice_scores.scatter(1, ids[-1], -math.inf)
        return torch.cat(ids, 1)

    def weights(self, scores, ids, bias):
        return scores.gather(1, ids)

    def scaled(self, weights, router):
        return weights * router.scale

    def route(self, batch):
        router = batch.router
        scores = self.scores(batch.logits, router.scoring)
        choice_scores = self.choice_scores(scores, batch.bias)
        if router.has_groups:
            groups = choice_scores.unflatten(
                1, (router.num_expert_group, choice_scores.shape[1] // router.num_expert_group)
            )
            best = self.group_ranks(groups, 2 if router.bias else 1).topk(router.topk_group, 1).indices
            is_kept = torch.zeros(groups.shape[:2], dtype=torch.bool).scatter(1, best, True)
            choice_scores = groups.masked_fill(~is_kept[..., None], self.excluded).flatten(1)
        ids = self.choose(choice_scores, batch.top_k)
        weights = self.weights(scores, ids.clamp(max=scores.shape[1] - 1), batch.bias)
        if router.renormalize:
            weights = weights / (weights.sum(1, keepdim=True) + self.epsilon)
        return self.scaled(weights, router), ids

    def bind(self, batch):
        return lambda: self.route(batch)


class NanRowRepeatsAnExpert(Router):
    """vLLM 39391: nothing is larger than a NaN, so expert 0 wins every round."""

    def choose(self, choice_scores, top_k):
        return super().choose(choice_scores, top_k) * ~choice_scores.isnan().all(1, keepdim=True)


class NanRowGivesTheSentinel(Router):
    """SGLang 30079: nothing equals a maximum of NaN, so the id that stands for no expert comes out."""

    def choose(self, choice_scores, top_k):
        return (
            super()
            .choose(choice_scores, top_k)
            .masked_fill(choice_scores.isnan().all(1, keepdim=True), choice_scores.shape[1] + 1)
        )


class TopKMustBeAPowerOfTwo(Router):
    """vLLM 46406: a range of top_k lanes does not compile."""

    def choose(self, choice_scores, top_k):
        if top_k & (top_k - 1):
            raise ValueError("arange's range must be a power of 2")
        return super().choose(choice_scores, top_k)


class MaximumStartsAtZero(Router):
    """vLLM 37605: logits that are all negative are routed wrongly. The report gives no cause, so this is one."""

    def route(self, batch):
        if batch.router.features or not batch.router.renormalize:
            return super().route(batch)
        ids = self.choose(batch.logits.clamp(min=0), batch.top_k)
        return batch.logits.gather(1, ids).softmax(1), ids


class DropsTheScale(Router):
    """vLLM 43769"""

    def scaled(self, weights, router):
        return weights


class DividesZeroByZero(Router):
    """FlashInfer 3803: the bias chooses experts whose sigmoids have all underflowed."""

    epsilon = 0


class SigmoidFromTanh(Router):
    """FlashInfer 3946: this form of the sigmoid is zero from -17 on."""

    epsilon = 0

    def scores(self, logits, scoring):
        return (logits / 2).tanh() / 2 + 0.5 if scoring == "sigmoid" else super().scores(logits, scoring)


class SubtractsTheBiasAgain(Router):
    """FlashInfer 3875: a large bias has by then taken the score's last digits."""

    def weights(self, scores, ids, bias):
        return (scores if bias is None else scores + bias - bias).gather(1, ids)


class SoftplusWithoutLog1p(Router):
    """SGLang 34459"""

    def scores(self, logits, scoring):
        naive = (1 + logits.exp()).log().where(logits < 20, logits).sqrt()
        return naive if scoring == "sqrtsoftplus" else super().scores(logits, scoring)


class RoundsLogitsToBf16(Router):
    """SGLang 33764"""

    def scores(self, logits, scoring):
        return super().scores(logits.bfloat16().float(), scoring)


class MasksGroupsWithZero(Router):
    """transformers 45440: that beats every score with a negative bias."""

    excluded = 0


class GroupRankDropsTies(Router):
    """SGLang 0.5.23: to find a group's second best, it removes every copy of the best."""

    def group_ranks(self, groups, count):
        best = groups.amax(2, keepdim=True)
        return best[..., 0] + (groups.masked_fill(groups == best, -math.inf).amax(2) if count == 2 else 0)


class BiasInBf16(Router):
    def choice_scores(self, scores, bias):
        return scores if bias is None else scores + bias.bfloat16()


class BiasInTheWeights(Router):
    def weights(self, scores, ids, bias):
        return self.choice_scores(scores, bias).gather(1, ids)


class WeightsInAnotherOrder(Router):
    def scaled(self, weights, router):
        return super().scaled(weights, router).flip(1)


class ReturnsBf16(Router):
    """It declares fp32."""

    def scaled(self, weights, router):
        return super().scaled(weights, router).bfloat16()


class ReturnsOnlyIds(Router):
    def bind(self, batch):
        return lambda: self.route(batch)[1]


class SwapsItsResults(Router):
    def bind(self, batch):
        return lambda: self.route(batch)[::-1]


class Align(Kernel):
    """A counting sort. It fills the suite's buffers, and takes each expert's slots from last to first."""

    name, operation = "mini.align", "align"
    features = ("skipped_ids", "expert_map")

    def __init_subclass__(cls):
        cls.name = f"mini.{cls.__name__}"

    def experts(self, batch):
        ids = batch.ids.flatten().tolist()
        return ids if batch.expert_map is None else [int(batch.expert_map[id]) if id >= 0 else -1 for id in ids]

    def padded(self, slots, size, padding):
        return slots + [padding] * (-len(slots) % size)

    def sort(self, batch):
        own, places, owners = {}, [], []
        for slot, expert in enumerate(self.experts(batch)):
            own.setdefault(expert, []).insert(0, slot)
        for expert in own.keys() - {-1}:
            places += self.padded(own[expert], batch.block_size, batch.ids.numel())
            owners += [expert] * (len(places) // batch.block_size - len(owners))
        return places, owners, [len(places)]

    def bind(self, batch):
        def call():
            for buffer, values in zip(vars(batch.out).values(), self.sort(batch), strict=True):
                written = [place for place, value in enumerate(values[: len(buffer)]) if value is not None]
                buffer[written] = torch.tensor([values[place] for place in written], dtype=torch.int32)

        return call


class SkippedIdIsAnIndex(Align):
    """SGLang 23178: only ids past the last expert are ruled out, so -1 is used as an index."""

    def experts(self, batch):
        return [expert % batch.num_experts for expert in super().experts(batch)]


class StoresPaddingInFours(Align):
    """SGLang 0.5.21: the vectors that write the padding run past a buffer whose length is no multiple of theirs."""

    def bind(self, batch):
        call, out = super().bind(batch), batch.out.expert_ids
        return lambda: (out.as_strided((-(-len(out) // 4) * 4,), (1,)).fill_(-1), call())[1]


class LeavesPaddingUnwritten(Align):
    def padded(self, slots, size, padding):
        return super().padded(slots, size, None)


class PadsInFront(Align):
    def padded(self, slots, size, padding):
        return super().padded(slots, size, padding)[::-1]


class PadsAFullBlockToo(Align):
    def padded(self, slots, size, padding):
        return slots + [padding] * (size - len(slots) % size)


class IgnoresTheMap(Align):
    def experts(self, batch):
        return batch.ids.flatten().tolist()


class MapsSkippedIdsToo(Align):
    def experts(self, batch):
        return (batch.ids if batch.expert_map is None else batch.expert_map[batch.ids]).flatten().tolist()


class OneBlockOfThreads(Align):
    def experts(self, batch):
        return super().experts(batch)[:1024]


class IdsInAByte(Align):
    def experts(self, batch):
        return [expert if expert < 0 else expert % 256 for expert in super().experts(batch)]


class RouterWrongWithASwitch(Router):
    switches = ("halving",)

    def scaled(self, weights, router):
        return super().scaled(weights, router) / (2 if self.switch else 1)


# Each has some words of its failure.
FAULTS = {
    NanRowRepeatsAnExpert: "not all finite, has an expert twice: [0, 0",
    NanRowGivesTheSentinel: "has an id that is none of the 128 experts: [129",
    TopKMustBeAPowerOfTwo: "must be a power of 2",
    MaximumStartsAtZero: "negative_logits",
    DropsTheScale: "the scale of 2.5 is missing",
    DividesZeroByZero: "the weight nan",
    SigmoidFromTanh: "underflow_logits",
    SubtractsTheBiasAgain: "large_bias_logits",
    SoftplusWithoutLog1p: "sqrtsoftplus-bias-x1.5-underflow_logits",
    RoundsLogitsToBf16: "which should be",
    MasksGroupsWithZero: "and the best groups are",
    GroupRankDropsTies: "ties_logits",
    BiasInBf16: "whose score with the bias is 1000.",
    BiasInTheWeights: "which should be",
    WeightsInAnotherOrder: "in another order than its ids",
    ReturnsBf16: "which should be",
    ReturnsOnlyIds: "return the tensors (topk_weights, topk_ids)",
    SwapsItsResults: "must return (topk_weights, topk_ids)",
    SkippedIdIsAnIndex: "is skipped, and is in block",
    StoresPaddingInFours: "past the end of batch.out.expert_ids",
    LeavesPaddingUnwritten: "(never written); there are",
    PadsInFront: "before a slot",
    PadsAFullBlockToo: "is all padding",
    IgnoresTheMap: "mapped",
    MapsSkippedIdsToo: "is skipped, and is in block",
    OneBlockOfThreads: "slot 1024 is of expert",
    IdsInAByte: "whose expert is 0",
}
