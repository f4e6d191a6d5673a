// Shared by the recurrent layers. A workgroup scans `p.num_tokens` rows of `inputs` with its state in registers, so one
// shader serves both prefill and decode.
//
// Each thread has MATRIX_ROWS vectors of a matrix, and then the last CONV_WIDTH - 1 inputs of its four channels of the
// convolution. In memory they are [workgroup, vector, thread]. The state before position n is in `state{n % RING}`.
#from "common/tensors.wgsl" import bind with context
#include "common/math.wgsl"
#set STATE_VECS = MATRIX_ROWS + CONV_WIDTH - 1
{{ bind("inputs", ALIGNED) }}
{{ bind("out", ALIGNED) }}
{{ bind("params") }}
{{ bind("positions") }}
#for slot in range(RING)
{{ bind("state%d" % slot, true) }}
#endfor

#for i in range(STATE_VECS)
var<private> s{{ i }}: vec4f;
#endfor
#for tap in range(CONV_WIDTH)
var<private> tap{{ tap }}: vec4f;
#endfor

fn start_position() -> i32 { return {{ "positions_load(p.first_token)" if "positions" in tensors else "p.start_position" }}; }

fn state_offset(group: i32, i: i32) -> i32 { return 4 * ((group * {{ STATE_VECS }} + i) * THREADS + thread); }

// Before position 0 the state is uninitialised, and counts as 0.
fn load_state(group: i32, position: i32) {
#for slot in range(RING)
    if position % {{ RING }} == {{ slot }} {
#for i in range(STATE_VECS)
        s{{ i }} = state{{ slot }}_load4(state_offset(group, {{ i }}), position);
#endfor
    }
#endfor
}

fn store_state(group: i32, position: i32) {
#for slot in range(RING)
    if position % {{ RING }} == {{ slot }} {
#for i in range(STATE_VECS)
        state{{ slot }}_store4(state_offset(group, {{ i }}), 4, s{{ i }});
#endfor
    }
#endfor
}

// `params` begins with the convolution's weight, which is [channels, CONV_WIDTH].
fn load_taps(channel: i32) {
#for tap in range(CONV_WIDTH)
    tap{{ tap }} = vec4f({% for j in range(4) %}params_load((channel + {{ j }}) * {{ CONV_WIDTH }} + {{ tap }}), {% endfor %});
#endfor
}

// One step of the causal convolution.
fn convolve(x: vec4f) -> vec4f {
    var result = tap{{ CONV_WIDTH - 1 }} * x;
#for i in range(MATRIX_ROWS, STATE_VECS)
    result += tap{{ loop.index0 }} * s{{ i }};
    s{{ i }} = {{ "x" if loop.last else "s%d" % (i + 1) }};
#endfor
    return result;
}
