// A strided view of src goes to dst, from p.offset on. Only whole words can be stored, so a thread makes one.
// Where everything is aligned, an element and a word are both 16 bytes.
#from "common/tensors.wgsl" import declare with context
{{ declare("src", WORD) }}
{{ declare("dst", WORD) }}

const PER_WORD = {{ PER_WORD }};
const BITS = {{ 32 // PER_WORD }}u;

fn element(position: i32) -> {{ WORD }} {
    var rest = position;
    var i = p.start;
#for d in range(DIMS)
#if loop.last
    i += rest * p.stride{{ d }};
#else
    i += rest % p.size{{ d }} * p.stride{{ d }};
    rest /= p.size{{ d }};
#endif
#endfor
    return src[i / PER_WORD]{{ " >> (BITS * u32(i % PER_WORD))" if PER_WORD > 1 }};
}

fn run(group: i32, t: i32) {
    let word = p.offset / PER_WORD + group * THREADS + t;
    let first = word * PER_WORD - p.offset;
    if first >= p.count {
        return;
    }
#if PER_WORD == 1
    dst[word] = element(first);
#else
    var value = dst[word];
    for (var j = max(-first, 0); j < min(PER_WORD, p.count - first); j++) {
        value = insertBits(value, element(first + j), BITS * u32(j), BITS);
    }
    dst[word] = value;
#endif
}
