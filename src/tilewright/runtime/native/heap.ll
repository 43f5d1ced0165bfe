; The allocator. Fresh memory costs a page fault for every page, so each model has a heap that keeps
; a few released blocks for its next runs.
;
; - Nothing here takes a lock, so a fork cannot leave one held. A kept block is in one slot, and
;   belongs to whoever swaps it out.
; - A block serves requests down to half its size. One that serves none for 16 runs is freed within
;   16 more, so memory follows recent need.
; - Outputs may outlive their model. The heap lasts until its last block comes back.

; The 64 bytes before a block's data.
%Block = type {
  ptr,  ; 0 next, in its run's list
  ptr,  ; 1 link: the pointer in that list that points here
  ptr,  ; 2 heap, or null for a block too small to be worth keeping
  i64,  ; 3 bytes, with this header
  [4 x i64]
}

%Heap = type {
  [16 x i64],  ; 0 slots: a kept block's address << 2 | its size class, or 0
  [16 x i64],  ; 1 stamps: the value of `runs` when each slot was filled
  i64,         ; 2 runs
  i64,         ; 3 references: the model, and each block in use
  i64          ; 4 closed: whether the model is gone
}

; Four classes to each power of two, so that a slowly growing size seldom needs a new block.
; Returns the class, which is below 256, and its size in bytes.
define internal { i64, i64 } @size_class(i64 %bytes) #0 {
  %last = sub i64 %bytes, 1
  %zeros = call i64 @llvm.ctlz.i64(i64 %last, i1 true)
  %shift = sub i64 61, %zeros
  %leading = lshr i64 %last, %shift  ; 4 to 7
  %octave = shl i64 %shift, 2
  %class = add i64 %octave, %leading
  %steps = add i64 %leading, 1
  %size = shl i64 %steps, %shift
  %half = insertvalue { i64, i64 } poison, i64 %class, 0
  %both = insertvalue { i64, i64 } %half, i64 %size, 1
  ret { i64, i64 } %both
}

; Memory from the system, or null. From 2 MiB up, `bytes` is a multiple of the page size, and the
; memory is a mapping of its own, aligned for huge pages.
define internal ptr @acquire_memory(i64 %bytes) #0 {
start:
  %result = alloca ptr
  %is_large = icmp uge i64 %bytes, u0x200000
  br i1 %is_large, label %map, label %small

small:
  %error = call i32 @posix_memalign(ptr %result, i64 64, i64 %bytes)
  %is_ok = icmp eq i32 %error, 0
  %memory = load ptr, ptr %result
  %memory_or_null = select i1 %is_ok, ptr %memory, ptr null
  ret ptr %memory_or_null

map:
  %padded = add i64 %bytes, u0x200000
  %flags = load i32, ptr @anonymous_mapping
  %mapping = call ptr @mmap(ptr null, i64 %padded, i32 3, i32 %flags, i32 -1, i64 0)  ; read, write
  %address = ptrtoint ptr %mapping to i64
  %has_failed = icmp eq i64 %address, -1
  br i1 %has_failed, label %failed, label %trim

trim:
  %negated = sub i64 0, %address
  %before = and i64 %negated, u0x1FFFFF
  %after = sub i64 u0x200000, %before
  %aligned = getelementptr i8, ptr %mapping, i64 %before
  %end = getelementptr i8, ptr %aligned, i64 %bytes
  call i32 @munmap(ptr %mapping, i64 %before)
  call i32 @munmap(ptr %end, i64 %after)
  call void @advise_huge_pages(ptr %aligned, i64 %bytes)
  ret ptr %aligned

failed:
  ret ptr null
}

; Gives the block in a slot's word back to the system. The word may be 0.
define internal void @discard(i64 %word) #0 {
start:
  %is_empty = icmp eq i64 %word, 0
  br i1 %is_empty, label %done, label %measure

measure:
  %block = call ptr @block_in(i64 %word)
  %bytes.at = getelementptr %Block, ptr %block, i64 0, i32 3
  %bytes = load i64, ptr %bytes.at
  %is_large = icmp uge i64 %bytes, u0x200000
  br i1 %is_large, label %unmap, label %small

unmap:
  call i32 @munmap(ptr %block, i64 %bytes)
  br label %done

small:
  call void @free(ptr %block)
  br label %done

done:
  ret void
}

define internal ptr @block_in(i64 %word) #0 {
  %shifted = lshr i64 %word, 2
  %address = and i64 %shifted, -64
  %block = inttoptr i64 %address to ptr
  ret ptr %block
}

; The slot with the smallest class that is at least `least`, if there is one. Empty is class 0.
define internal i64 @smallest_slot(ptr %heap, i64 %least) #0 {
start:
  br label %scan

scan:
  %slot = phi i64 [0, %start], [%next, %scan]
  %best = phi i64 [-1, %start], [%better, %scan]
  %word.at = getelementptr i64, ptr %heap, i64 %slot
  %word = load atomic i64, ptr %word.at monotonic, align 8
  %class = and i64 %word, 255
  %excess = sub i64 %class, %least  ; too small wraps to huge
  %high = shl i64 %excess, 4
  %ranked = or i64 %high, %slot
  %better = call i64 @llvm.umin.i64(i64 %best, i64 %ranked)
  %next = add i64 %slot, 1
  %is_last = icmp eq i64 %next, 16
  br i1 %is_last, label %done, label %scan

done:
  %found = and i64 %better, 15
  ret i64 %found
}

; A kept block of `class` or up to twice its size, or null.
define internal ptr @reuse(ptr %heap, i64 %class) #0 {
start:
  br label %look

look:
  %slot = call i64 @smallest_slot(ptr %heap, i64 %class)
  %word.at = getelementptr i64, ptr %heap, i64 %slot
  %word = load atomic i64, ptr %word.at monotonic, align 8
  %kept_class = and i64 %word, 255
  %excess = sub i64 %kept_class, %class
  %fits = icmp ule i64 %excess, 4
  br i1 %fits, label %take, label %none

take:
  %exchange = cmpxchg ptr %word.at, i64 %word, i64 0 acquire monotonic
  %is_taken = extractvalue { i64, i1 } %exchange, 1
  br i1 %is_taken, label %taken, label %look

taken:
  %block = call ptr @block_in(i64 %word)
  ret ptr %block

none:
  ret ptr null
}

; A block with room for `bytes` of data, or null.
define internal ptr @new_block(ptr %heap, i64 %bytes) #0 {
start:
  %is_possible = icmp ult i64 %bytes, u0x800000000000
  br i1 %is_possible, label %classify, label %failed

classify:
  %needed = add i64 %bytes, 64
  %is_small = icmp ult i64 %needed, 16384
  br i1 %is_small, label %fresh, label %look

look:
  %rounded = call { i64, i64 } @size_class(i64 %needed)
  %class = extractvalue { i64, i64 } %rounded, 0
  %class_bytes = extractvalue { i64, i64 } %rounded, 1
  %kept = call ptr @reuse(ptr %heap, i64 %class)
  %is_kept = icmp ne ptr %kept, null
  br i1 %is_kept, label %count, label %fresh

fresh:
  %size = phi i64 [%needed, %classify], [%class_bytes, %look]
  %home = phi ptr [null, %classify], [%heap, %look]
  %new = call ptr @acquire_memory(i64 %size)
  %has_failed = icmp eq ptr %new, null
  br i1 %has_failed, label %failed, label %label

label:
  %heap.at = getelementptr %Block, ptr %new, i64 0, i32 2
  %bytes.at = getelementptr %Block, ptr %new, i64 0, i32 3
  store ptr %home, ptr %heap.at
  store i64 %size, ptr %bytes.at
  br i1 %is_small, label %small, label %count

small:
  ret ptr %new

count:
  %block = phi ptr [%kept, %look], [%new, %label]
  %references.at = getelementptr %Heap, ptr %heap, i64 0, i32 3
  atomicrmw add ptr %references.at, i64 1 monotonic
  ret ptr %block

failed:
  ret ptr null
}

; Takes back a block that is in no run's list, given its data. Any thread may call this at any time.
; When the slots are full the smallest block goes, as it is the cheapest to replace.
define internal void @recycle(ptr %data) #0 {
start:
  %block = getelementptr %Block, ptr %data, i64 -1
  %heap.at = getelementptr %Block, ptr %block, i64 0, i32 2
  %heap = load ptr, ptr %heap.at
  %is_small = icmp eq ptr %heap, null
  br i1 %is_small, label %small, label %compare

small:
  call void @free(ptr %block)
  ret void

compare:
  %bytes.at = getelementptr %Block, ptr %block, i64 0, i32 3
  %bytes = load i64, ptr %bytes.at
  %rounded = call { i64, i64 } @size_class(i64 %bytes)
  %class = extractvalue { i64, i64 } %rounded, 0
  %address = ptrtoint ptr %block to i64
  %shifted = shl i64 %address, 2
  %word = or i64 %shifted, %class
  %slot = call i64 @smallest_slot(ptr %heap, i64 0)
  %word.at = getelementptr i64, ptr %heap, i64 %slot
  %rival = load atomic i64, ptr %word.at monotonic, align 8
  %rival_class = and i64 %rival, 255
  %is_larger = icmp ugt i64 %class, %rival_class
  %closed.at = getelementptr %Heap, ptr %heap, i64 0, i32 4
  %closed = load atomic i64, ptr %closed.at monotonic, align 8
  %is_open = icmp eq i64 %closed, 0
  %is_wanted = and i1 %is_larger, %is_open
  br i1 %is_wanted, label %keep, label %done

keep:
  %runs.at = getelementptr %Heap, ptr %heap, i64 0, i32 2
  %runs = load atomic i64, ptr %runs.at monotonic, align 8
  %stamp.at = getelementptr %Heap, ptr %heap, i64 0, i32 1, i64 %slot
  store atomic i64 %runs, ptr %stamp.at monotonic, align 8
  %evicted = atomicrmw xchg ptr %word.at, i64 %word acq_rel
  br label %done

done:
  %unwanted = phi i64 [%word, %compare], [%evicted, %keep]
  call void @discard(i64 %unwanted)
  call void @drop_reference(ptr %heap)
  ret void
}

define internal void @empty_slot(ptr %heap, i64 %slot) #0 {
  %word.at = getelementptr i64, ptr %heap, i64 %slot
  %word = atomicrmw xchg ptr %word.at, i64 0 acquire
  call void @discard(i64 %word)
  ret void
}

define internal void @empty_heap(ptr %heap) #0 {
start:
  br label %each

each:
  %slot = phi i64 [0, %start], [%next, %each]
  call void @empty_slot(ptr %heap, i64 %slot)
  %next = add i64 %slot, 1
  %is_last = icmp eq i64 %next, 16
  br i1 %is_last, label %done, label %each

done:
  ret void
}

; Counts a run, and empties one slot, in rotation, if it has lain unused.
define internal void @age_heap(ptr %heap) #0 {
start:
  %runs.at = getelementptr %Heap, ptr %heap, i64 0, i32 2
  %runs = atomicrmw add ptr %runs.at, i64 1 monotonic
  %slot = and i64 %runs, 15
  %stamp.at = getelementptr %Heap, ptr %heap, i64 0, i32 1, i64 %slot
  %stamp = load atomic i64, ptr %stamp.at monotonic, align 8
  %age = sub i64 %runs, %stamp
  %is_stale = icmp sge i64 %age, 16
  br i1 %is_stale, label %stale, label %done

stale:
  call void @empty_slot(ptr %heap, i64 %slot)
  br label %done

done:
  ret void
}

; A heap with one reference, which `@close_heap` gives up. Null if there is no memory.
define internal ptr @open_heap() #0 {
start:
  %bytes = ptrtoint ptr getelementptr (%Heap, ptr null, i64 1) to i64
  %heap = call ptr @calloc(i64 1, i64 %bytes)
  %has_failed = icmp eq ptr %heap, null
  br i1 %has_failed, label %done, label %count

count:
  %references.at = getelementptr %Heap, ptr %heap, i64 0, i32 3
  store i64 1, ptr %references.at
  br label %done

done:
  ret ptr %heap
}

define internal void @close_heap(ptr %heap) #0 {
  %closed.at = getelementptr %Heap, ptr %heap, i64 0, i32 4
  store atomic i64 1, ptr %closed.at monotonic, align 8
  call void @empty_heap(ptr %heap)
  call void @drop_reference(ptr %heap)
  ret void
}

define internal void @drop_reference(ptr %heap) #0 {
start:
  %references.at = getelementptr %Heap, ptr %heap, i64 0, i32 3
  %references = atomicrmw sub ptr %references.at, i64 1 acq_rel
  %was_last = icmp eq i64 %references, 1
  br i1 %was_last, label %destroy, label %done

destroy:
  call void @empty_heap(ptr %heap)  ; of any block that came back while the heap was closing
  call void @free(ptr %heap)
  br label %done

done:
  ret void
}
