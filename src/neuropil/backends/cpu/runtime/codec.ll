; Lists the elements of a residual whose size reaches a threshold, as (position << 1) | sign.
; Task n scans `span` elements from n * span, writes from that place in `codes`, and notes its count.
%Search = type { ptr, ptr, ptr, i64, i64, i64, i64 }  ; residual, codes, counts, length, span, threshold's bits, whether to take it off

declare <32 x float> @llvm.fabs.v32f32(<32 x float>)
declare float @llvm.fabs.f32(float)
declare float @llvm.copysign.f32(float, float)
declare i32 @llvm.cttz.i32(i32, i1)
declare i64 @llvm.umin.i64(i64, i64)

define void @find_large(ptr %arguments, i64 %first, i64 %end, i64 %step) {
entry:
  %search = load %Search, ptr %arguments
  %residual = extractvalue %Search %search, 0
  %codes = extractvalue %Search %search, 1
  %counts = extractvalue %Search %search, 2
  %length = extractvalue %Search %search, 3
  %span = extractvalue %Search %search, 4
  %wide = extractvalue %Search %search, 5
  %subtracts = extractvalue %Search %search, 6
  %changes = icmp ne i64 %subtracts, 0
  %narrow = trunc i64 %wide to i32
  %threshold = bitcast i32 %narrow to float
  %one = insertelement <32 x float> poison, float %threshold, i64 0
  %thresholds = shufflevector <32 x float> %one, <32 x float> poison, <32 x i32> zeroinitializer
  br label %begin_task
begin_task:
  %task = phi i64 [%first, %entry], [%next_task, %end_task]
  %start = mul i64 %task, %span
  %limit = add i64 %start, %span
  %stop = call i64 @llvm.umin.i64(i64 %limit, i64 %length)
  br label %block
block:
  %base = phi i64 [%start, %begin_task], [%next_base, %end_block]
  %written = phi i64 [%start, %begin_task], [%written_now, %end_block]
  %left = sub i64 %stop, %base
  %is_whole = icmp sge i64 %left, 32
  br i1 %is_whole, label %whole, label %rest
whole:
  %place = getelementptr float, ptr %residual, i64 %base
  %values = load <32 x float>, ptr %place, align 4
  %sizes = call <32 x float> @llvm.fabs.v32f32(<32 x float> %values)
  %reach = fcmp oge <32 x float> %sizes, %thresholds
  %large = bitcast <32 x i1> %reach to i32
  br label %candidates
rest:
  %few = trunc i64 %left to i32
  %beyond = shl i32 1, %few
  %all = sub i32 %beyond, 1
  br label %candidates
candidates:
  %mask = phi i32 [%large, %whole], [%all, %rest], [%others, %test], [%others, %note], [%others, %take_off]
  %written_now = phi i64 [%written, %whole], [%written, %rest], [%written_now, %test], [%one_more, %note], [%one_more, %take_off]
  %none = icmp eq i32 %mask, 0
  br i1 %none, label %end_block, label %test
test:
  %lane = call i32 @llvm.cttz.i32(i32 %mask, i1 true)
  %lower = sub i32 %mask, 1
  %others = and i32 %mask, %lower
  %offset = zext i32 %lane to i64
  %position = add i64 %base, %offset
  %element = getelementptr float, ptr %residual, i64 %position
  %value = load float, ptr %element
  %size = call float @llvm.fabs.f32(float %value)
  %reaches = fcmp oge float %size, %threshold
  br i1 %reaches, label %note, label %candidates
note:
  %bits = bitcast float %value to i32
  %sign = lshr i32 %bits, 31
  %short = trunc i64 %position to i32
  %shifted = shl i32 %short, 1
  %code = or i32 %shifted, %sign
  %slot = getelementptr i32, ptr %codes, i64 %written_now
  store i32 %code, ptr %slot
  %one_more = add i64 %written_now, 1
  br i1 %changes, label %take_off, label %candidates
take_off:
  %sent = call float @llvm.copysign.f32(float %threshold, float %value)
  %kept = fsub float %value, %sent
  store float %kept, ptr %element
  br label %candidates
end_block:
  %next_base = add i64 %base, 32
  %more_blocks = icmp slt i64 %next_base, %stop
  br i1 %more_blocks, label %block, label %end_task
end_task:
  %found = sub i64 %written_now, %start
  %count = getelementptr i64, ptr %counts, i64 %task
  store i64 %found, ptr %count
  %next_task = add i64 %task, 1
  %more_tasks = icmp ult i64 %next_task, %end
  br i1 %more_tasks, label %begin_task, label %done
done:
  ret void
}
