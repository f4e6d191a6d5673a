// Copies a strided view of src to dst, from p.dst_offset on. Only whole words can be stored, so a thread assembles one.
// When everything is aligned, an element and a word are both a 16-byte vector.
#from "common/tensors.wgsl" import declare with context
{{ declare("src", WORD) }}
{{ declare("dst", WORD) }}

const PER_WORD = {{ PER_WORD }};
const BITS = {{ 32 // PER_WORD }}u;

fn load_element(position: i32) -> {{ WORD }} {
    var rest = position;
    var i = p.src_offset;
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

fn run(group: i32, tid: i32) {
    let word = p.dst_offset / PER_WORD + group * THREADS + tid;
    let first = word * PER_WORD - p.dst_offset;
    if first >= p.count {
        return;
    }
#if PER_WORD == 1
    dst[word] = load_element(first);
#else
    var value = dst[word];
    for (var j = max(-first, 0); j < min(PER_WORD, p.count - first); j++) {
        value = insertBits(value, load_element(first + j), BITS * u32(j), BITS);
    }
    dst[word] = value;
#endif
}
