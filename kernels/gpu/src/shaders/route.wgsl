// Selects the top-k experts, with a workgroup for each row. Each expert counts the experts that
// beat it, and so finds its rank.

struct Params {
    first_y: u32,
    experts: u32,
    top_k: u32,
    groups: u32,
    kept_groups: u32,
    is_sigmoid: u32,
    // What the weights are divided by: 0 for nothing, 1 for the sum of the top-k, and 2 for the sum
    // of all.
    divisor: u32,
    scale: f32,
    has_bias: u32,
    has_scales: u32,
}

@group(0) @binding(1) var<storage> logits: array<f32>;
@group(0) @binding(2) var<storage> bias: array<f32>;
@group(0) @binding(3) var<storage> scales: array<f32>;
// Each choice is an expert, and the bits of its weight.
@group(0) @binding(5) var<storage, read_write> routes: array<vec2u>;

var<workgroup> keys: array<u32, MAX_EXPERTS>;
var<workgroup> group_keys: array<u32, MAX_EXPERTS>;
var<workgroup> winners: array<u32, MAX_EXPERTS>;

// Maps a score to an integer that sorts as the score does. The order is total even with NaNs, so
// every rank has one expert.
fn key_of(score: f32) -> u32 {
    let bits = bitcast<u32>(score);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn beats(key: u32, index: u32, other_key: u32, other: u32) -> u32 {
    return u32(key > other_key || (key == other_key && index < other));
}

fn score_of(start: u32, expert: u32) -> f32 {
    var score = logits[start + expert];
    if params.is_sigmoid != 0u {
        score = sigmoid(score);
    }
    if params.has_bias != 0u {
        score += bias[expert];
    }
    return score;
}

fn best_two(start: u32, first: u32, count: u32) -> f32 {
    var best = vec2(LOWEST / 2.0);
    for (var expert = first; expert < first + count; expert++) {
        let score = score_of(start, expert);
        best = vec2(max(best.x, score), max(best.y, min(best.x, score)));
    }
    return best.x + best.y;
}

fn is_kept(group: u32) -> bool {
    var place = 0u;
    for (var other = 0u; other < params.groups; other++) {
        place += beats(group_keys[other], other, group_keys[group], group);
    }
    return place < params.kept_groups;
}

fn weight_of(logit: f32, highest: f32) -> f32 {
    return select(bounded_exp(logit - highest), sigmoid(logit), params.is_sigmoid != 0u);
}

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    let row = thread.group.y + params.first_y;
    let start = row * params.experts;
    let size = params.experts / params.groups;
    let has_groups = params.kept_groups < params.groups;
    for (var group = thread.index; has_groups && group < params.groups; group += THREADS) {
        group_keys[group] = key_of(best_two(start, group * size, size));
    }
    workgroupBarrier();
    var highest = LOWEST;
    for (var expert = thread.index; expert < params.experts; expert += THREADS) {
        let is_open = !has_groups || is_kept(expert / size);
        keys[expert] = select(0u, key_of(score_of(start, expert)), is_open);
        highest = max(highest, logits[start + expert]);
    }
    workgroupBarrier();
    highest = reduce(thread, vec4(highest), true).x;

    // The element at each value of `divisor` collects that divisor.
    var sums = vec4(0.0);
    for (var expert = thread.index; expert < params.experts; expert += THREADS) {
        var place = 0u;
        for (var other = 0u; other < params.experts; other++) {
            place += beats(keys[other], other, keys[expert], expert);
        }
        winners[place] = expert;
        let weight = weight_of(logits[start + expert], highest);
        sums += vec4(0.0, select(0.0, weight, place < params.top_k), weight, 0.0);
    }
    workgroupBarrier();
    sums = reduce(thread, sums, false) + vec4(1.0, 1e-20, 0.0, 0.0);

    for (var place = thread.index; place < params.top_k; place += THREADS) {
        let expert = winners[place];
        var weight = weight_of(logits[start + expert], highest) / sums[params.divisor] * params.scale;
        if params.has_scales != 0u {
            weight *= scales[expert];
        }
        routes[row * params.top_k + place] = vec2(expert, bitcast<u32>(weight));
    }
}
