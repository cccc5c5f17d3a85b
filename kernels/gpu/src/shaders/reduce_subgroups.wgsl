// Sums and maxima over a workgroup of THREADS, by subgroup operations.

struct Thread {
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) index: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

var<workgroup> shares: array<vec4f, THREADS>;

// Gives the value of the thread whose index differs in the bit `span`, which is below MIN_SUBGROUP.
fn shuffle_xor(value: vec4u, span: u32) -> vec4u {
    return subgroupShuffleXor(value, span);
}

// Every thread gets the result.
fn reduce(thread: Thread, value: vec4f, is_max: bool) -> vec4f {
    var result: vec4f;
    if is_max {
        result = subgroupMax(value);
    } else {
        result = subgroupAdd(value);
    }
    if THREADS <= MIN_SUBGROUP {
        return result;
    }
    if thread.lane == 0u {
        shares[thread.subgroup] = result;
    }
    workgroupBarrier();
    result = shares[0];
    for (var other = 1u; other < thread.subgroups; other++) {
        result = select(result + shares[other], max(result, shares[other]), is_max);
    }
    workgroupBarrier();
    return result;
}
