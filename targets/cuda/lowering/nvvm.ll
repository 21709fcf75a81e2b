; What the intrinsics call, on a GPU. `emulated.ll` defines the same functions for a CPU.

@shared = external addrspace(3) global [0 x i8], align 128

declare { i32, i1 } @llvm.nvvm.shfl.sync.i32(i32, i32, i32, i32, i32)

define internal i8* @onnxc.shared_memory() alwaysinline {
  %start = getelementptr [0 x i8], [0 x i8] addrspace(3)* @shared, i64 0, i64 0
  %generic = addrspacecast i8 addrspace(3)* %start to i8*
  ret i8* %generic
}

define internal void @onnxc.check(i8*, i64, i64, i64, i64, i64) alwaysinline {
  ret void
}

define internal float @onnxc.widen_half(i16 %bits) alwaysinline {
  %wide = call float asm "cvt.f32.f16 $0, $1;", "=f,h"(i16 %bits)
  ret float %wide
}

define internal i16 @onnxc.narrow_to_half(float %wide) alwaysinline {
  %bits = call i16 asm "cvt.rn.f16.f32 $0, $1;", "=h,f"(float %wide)
  ret i16 %bits
}

; The instruction's first operand goes to the upper half.
define internal i32 @onnxc.pair_f16(float %low, float %high) alwaysinline {
  %word = call i32 asm "cvt.rn.f16x2.f32 $0, $1, $2;", "=r,f,f"(float %high, float %low)
  ret i32 %word
}

define internal i32 @onnxc.pair_bf16(float %low, float %high) alwaysinline {
  %word = call i32 asm "cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f"(float %high, float %low)
  ret i32 %word
}

define internal float @onnxc.larger(float %a, float %b) alwaysinline {
  %larger = call float asm "max.f32 $0, $1, $2;", "=f,f,f"(float %a, float %b)
  ret float %larger
}

define internal float @onnxc.exp2(float %x) alwaysinline {
  %power = call float asm "ex2.approx.ftz.f32 $0, $1;", "=f,f"(float %x)
  ret float %power
}

define internal i32 @onnxc.round_to_tf32(float %x) alwaysinline {
  %bits = call i32 asm "cvt.rna.tf32.f32 $0, $1;", "=r,f"(float %x)
  ret i32 %bits
}

; After its limit the counter wraps to zero.
define internal i32 @onnxc.increment(i32* %generic, i32 %limit) alwaysinline {
  %counter = addrspacecast i32* %generic to i32 addrspace(1)*
  %old = call i32 asm sideeffect "atom.acq_rel.gpu.global.inc.u32 $0, [$1], $2;", "=r,l,r,~{memory}"
    (i32 addrspace(1)* %counter, i32 %limit)
  ret i32 %old
}

define internal void @onnxc.commit_copies() alwaysinline {
  call void asm sideeffect "cp.async.commit_group;", "~{memory}"()
  ret void
}

; All lanes take part, mode 0 reads from a given lane, and 31 makes the whole warp one segment.
define internal i32 @onnxc.shuffle(i32 %word, i32 %lane) alwaysinline convergent {
  %outcome = call { i32, i1 } @llvm.nvvm.shfl.sync.i32(i32 -1, i32 0, i32 %word, i32 %lane, i32 31)
  %moved = extractvalue { i32, i1 } %outcome, 0
  ret i32 %moved
}
