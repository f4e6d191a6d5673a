// A gated delta layer between its projections: the convolution, the gates, the delta rule and the gated norm.
//
// A workgroup takes one value head, whose state S is [K_DIM, V_DIM]. A thread holds four columns of MATRIX_ROWS rows.
// The first threads also convolve the head's q, k and v. Heads that share q and k each keep their own history of them,
// so no workgroup reads what another writes.
//
// A row of `inputs` is q, k, v, z, b and a. `params` is the convolution's weight, a_log, dt_bias and the norm's weight.
#include "common/recurrent.wgsl"
#set K_VECS = (K_DIM + 3) // 4
#set ROW_GROUPS = (K_DIM + MATRIX_ROWS - 1) // MATRIX_ROWS
#set V_VECS = (V_DIM + 3) // 4

const K_DIM = {{ K_DIM }};
const V_DIM = {{ V_DIM }};
const K_VECS = {{ K_VECS }};
const V_VECS = {{ V_VECS }};

var<workgroup> qkv: array<vec4f, 2 * K_VECS + V_VECS>;  // convolved, and not yet normalised
// Each thread's part of qᵀS and kᵀS, and of q · q, k · k and q · k.
var<workgroup> partial_qs: array<vec4f, THREADS>;
var<workgroup> partial_ks: array<vec4f, THREADS>;
var<workgroup> partial_dots: array<vec4f, {{ ROW_GROUPS }}>;
var<workgroup> squares: array<f32, V_VECS>;  // of the output

fn softplus(x: f32) -> f32 {
    let e = safe_exp(vec4f(-abs(x))).x;
    let series = e * (1.0 - e * (0.5 - e * (1.0 / 3.0 - e * (0.25 - e * 0.2))));  // 1 + e would round e away
    return max(x, 0.0) + select(log(1.0 + e), series, e < 0.05);
}

// The first of the four channels that this thread convolves, and how many of the head's remain from there.
fn conv_channels(head: i32) -> vec2i {
    if thread >= 2 * K_VECS {
        let d = 4 * (thread - 2 * K_VECS);
        return vec2i(2 * p.num_k_heads * K_DIM + head * V_DIM + d, V_DIM - d);
    }
    let k_head = head / (p.num_v_heads / p.num_k_heads);
    let d = thread % K_VECS * 4;
    return vec2i((thread / K_VECS * p.num_k_heads + k_head) * K_DIM + d, K_DIM - d);
}

fn run(head: i32, tid: i32) {
    let v_size = p.num_v_heads * V_DIM;
    let z_offset = 2 * p.num_k_heads * K_DIM + v_size;
    let b_offset = z_offset + v_size;
    let row_size = b_offset + 2 * p.num_v_heads;
    let column = tid % V_VECS;
    let row_group = tid / V_VECS;
    let d = 4 * column;
    let outputs = select(0, V_DIM - d, row_group == 0);  // that remain from d, if this thread stores any

    let position = start_position();
    let channels = conv_channels(head);
    let after_taps = z_offset * {{ CONV_WIDTH }};
    let decay_rate = exp(params_load(after_taps + head));
    let dt_bias = params_load(after_taps + p.num_v_heads + head);
    let norm_weight = params_load4(after_taps + 2 * p.num_v_heads + d, outputs);
    var next_x = inputs_load4(p.first_token * row_size + channels.x, channels.y);
    if channels.y > 0 {
        load_taps(channels.x);
    }
    load_state(head, position);

    for (var token = p.first_token; token < p.first_token + p.num_tokens; token++) {
        let row = token * row_size;
        let x = next_x;
        next_x = inputs_load4(row + row_size + channels.x, channels.y);
        let z = inputs_load4(row + z_offset + head * V_DIM + d, outputs);
        let b = inputs_load(row + b_offset + head);
        let a = inputs_load(row + b_offset + p.num_v_heads + head);
        if channels.y > 0 {
            qkv[tid] = select(vec4f(), silu(convolve(x)), LANES < vec4i(channels.y));
        }
        workgroupBarrier();

        var qs = vec4f();
        var ks = vec4f();
        var dots = vec4f();
        let v = qkv[2 * K_VECS + column];
#for i in range(MATRIX_ROWS // 4)
        let at{{ i }} = row_group * {{ MATRIX_ROWS // 4 }} + {{ i }};
        let q{{ i }} = select(vec4f(), qkv[min(at{{ i }}, K_VECS - 1)], at{{ i }} < K_VECS);
        let k{{ i }} = select(vec4f(), qkv[K_VECS + min(at{{ i }}, K_VECS - 1)], at{{ i }} < K_VECS);
        dots += vec4f(dot(q{{ i }}, q{{ i }}), dot(k{{ i }}, k{{ i }}), dot(q{{ i }}, k{{ i }}), 0.0);
#for j in range(4)
        qs += q{{ i }}[{{ j }}] * s{{ 4 * i + j }};
        ks += k{{ i }}[{{ j }}] * s{{ 4 * i + j }};
#endfor
#endfor
        partial_qs[tid] = qs;
        partial_ks[tid] = ks;
        if column == 0 && row_group < {{ ROW_GROUPS }} {
            partial_dots[row_group] = dots;
        }
        workgroupBarrier();

        ks = vec4f();
        dots = vec4f();
#for i in range(ROW_GROUPS)
        ks += partial_ks[{{ i * V_VECS }} + column];
        dots += partial_dots[{{ i }}];
#endfor
        let inv_norms = inverseSqrt(dots.xy + 1e-6);  // of q and k
        let decay = safe_exp(vec4f(-decay_rate * softplus(a + dt_bias))).x;
        let update = (v - ks * (decay * inv_norms.y)) * (sigmoid(vec4f(b)).x * inv_norms.y);
#for i in range(MATRIX_ROWS)
        s{{ i }} = s{{ i }} * decay + k{{ i // 4 }}[{{ i % 4 }}] * update;
#endfor
        // The new state's qᵀS follows from the old one's, which spares a second reduction.
        var result = vec4f();
        if row_group == 0 {
#for i in range(1, ROW_GROUPS)
            qs += partial_qs[{{ i * V_VECS }} + column];
#endfor
            result = (qs * decay + dots.z * update) * (inv_norms.x * inverseSqrt(f32(K_DIM)));
            squares[column] = dot(result, result);
        }
        workgroupBarrier();

        if row_group == 0 {
            let total = {% for i in range(V_VECS) %}{{ " + " if i }}squares[{{ i }}]{% endfor %};
            let normed = result * inverseSqrt(total / f32(V_DIM) + p.eps) * norm_weight;
            out_store4(token * v_size + head * V_DIM + d, outputs, normed * silu(z));
        }
    }
    store_state(head, position + p.num_tokens);
}
