// Sums and maxima over a workgroup of THREADS, a power of two, in its shared memory.

struct Thread {
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) index: u32,
}

var<workgroup> shares: array<vec4f, THREADS>;

// MIN_SUBGROUP is 1 here, so a thread has no other to shuffle with.
fn shuffle_xor(value: vec4u, span: u32) -> vec4u {
    return value;
}

// Every thread gets the result.
fn reduce(thread: Thread, value: vec4f, is_max: bool) -> vec4f {
    shares[thread.index] = value;
    workgroupBarrier();
    for (var span = THREADS / 2u; span > 0u; span /= 2u) {
        if thread.index < span {
            let own = shares[thread.index];
            let other = shares[thread.index + span];
            shares[thread.index] = select(own + other, max(own, other), is_max);
        }
        workgroupBarrier();
    }
    let result = shares[0];
    workgroupBarrier();
    return result;
}
