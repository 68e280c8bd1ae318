; Runs a list of instructions. `instructions.py` writes them.
;
; An instruction is a call of a kernel, or a gate if the kernel is null. A loop over steps is a call
; too: of `each_step`, by one thread that shares each kernel of the body with the others, or of
; `each_block`, where a thread takes its own rows, or its part of the neurons, and never waits.
; Both take some rounds from a first one, so that a loop over leaps can have them as its body.

%Call = type { ptr, ptr, i64, i64 }       ; kernel, arguments, tasks, parts
; calls, their count, steps, backward, where the pool is noted, steps in a call, steps in a round
%Scan = type { ptr, i64, i64, i64, ptr, i64, i64 }

; `state` holds three flags of 32 bits, and at byte 16 the pool. Returns the flags as bits.
define i64 @run(ptr %pool, ptr %calls, i64 %count, ptr %state) nounwind {
entry:
  %mode = call i64 @flush_denormals()
  store <4 x i32> zeroinitializer, ptr %state, align 4
  %noted = getelementptr i8, ptr %state, i64 16
  store ptr %pool, ptr %noted
  br label %fetch
fetch:
  %number = phi i64 [0, %entry], [%next, %call], [%next, %gate]
  %next = add i64 %number, 1
  %more = icmp ult i64 %number, %count
  br i1 %more, label %decode, label %done
decode:
  %instruction = getelementptr %Call, ptr %calls, i64 %number
  %kernel = load ptr, ptr %instruction
  %is_gate = icmp eq ptr %kernel, null
  br i1 %is_gate, label %gate, label %call
call:
  call void @perform(ptr %pool, ptr %instruction, i64 0)
  br label %fetch
gate:
  %so_far = load i128, ptr %state, align 4
  %is_clear = icmp eq i128 %so_far, 0
  br i1 %is_clear, label %fetch, label %done
done:
  call void @restore_mode(i64 %mode)
  %flags = load <4 x i32>, ptr %state, align 4
  %raised = trunc <4 x i32> %flags to <4 x i1>
  %bits = bitcast <4 x i1> %raised to i4
  %result = zext i4 %bits to i64
  ret i64 %result
}

define internal void @perform(ptr %pool, ptr %instruction, i64 %step) nounwind {
  %call = load %Call, ptr %instruction
  %kernel = extractvalue %Call %call, 0
  %arguments = extractvalue %Call %call, 1
  %tasks = extractvalue %Call %call, 2
  %parts = extractvalue %Call %call, 3
  call void @share(ptr %pool, ptr %kernel, ptr %arguments, i64 %tasks, i64 %parts, i64 %step)
  ret void
}

; With a negative block, every kernel runs whole. Otherwise `tasks` is the count for one block.
define internal void @through_steps(ptr %description, i64 %block, i64 %start) nounwind {
entry:
  %scan = load %Scan, ptr %description
  %calls = extractvalue %Scan %scan, 0
  %count = extractvalue %Scan %scan, 1
  %steps = extractvalue %Scan %scan, 2
  %direction = extractvalue %Scan %scan, 3
  %noted = extractvalue %Scan %scan, 4
  %length = extractvalue %Scan %scan, 5
  %stride = extractvalue %Scan %scan, 6
  %reach = add i64 %start, %length
  %is_last = icmp ugt i64 %reach, %steps
  %stop = select i1 %is_last, i64 %steps, i64 %reach
  %pool = load ptr, ptr %noted
  %backward = icmp ne i64 %direction, 0
  %is_whole = icmp slt i64 %block, 0
  br label %begin_step
begin_step:
  %round = phi i64 [%start, %entry], [%rounds, %end_step]
  %rounds = add i64 %round, %stride
  %mirrored = sub i64 %steps, %rounds
  %step = select i1 %backward, i64 %mirrored, i64 %round
  br label %fetch
fetch:
  %number = phi i64 [0, %begin_step], [%next, %called]
  %instruction = getelementptr %Call, ptr %calls, i64 %number
  br i1 %is_whole, label %whole, label %own_rows
whole:
  call void @perform(ptr %pool, ptr %instruction, i64 %step)
  br label %called
own_rows:
  %call = load %Call, ptr %instruction
  %kernel = extractvalue %Call %call, 0
  %arguments = extractvalue %Call %call, 1
  %tasks = extractvalue %Call %call, 2
  %first = mul i64 %block, %tasks
  %end = add i64 %first, %tasks
  call void %kernel(ptr %arguments, i64 %first, i64 %end, i64 %step)
  br label %called
called:
  %next = add i64 %number, 1
  %more_calls = icmp ult i64 %next, %count
  br i1 %more_calls, label %fetch, label %end_step
end_step:
  %more_steps = icmp ult i64 %rounds, %stop
  br i1 %more_steps, label %begin_step, label %done
done:
  ret void
}

define void @each_step(ptr %scan, i64 %first, i64 %end, i64 %step) nounwind {
  call void @through_steps(ptr %scan, i64 -1, i64 %step)
  ret void
}

define void @each_block(ptr %scan, i64 %first, i64 %end, i64 %step) nounwind {
entry:
  br label %each
each:
  %block = phi i64 [%first, %entry], [%next, %each]
  call void @through_steps(ptr %scan, i64 %block, i64 %step)
  %next = add i64 %block, 1
  %more = icmp ult i64 %next, %end
  br i1 %more, label %each, label %done
done:
  ret void
}
