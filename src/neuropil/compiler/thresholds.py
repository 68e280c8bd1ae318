"""Every number by which the compiler chooses one correct way over another, with its reason.

They change speed and the order of long sums, and nothing else. Tests lower them, so that small nets
take the paths of large ones.
"""

from __future__ import annotations

from dataclasses import dataclass

from neuropil.ir.tensor import Extent, Size


@dataclass(slots=True)
class Thresholds:
    # Equations
    gathered_elements: int = 1 << 15  # a parameter this long leaves the cache if read out of order
    swept_table_elements: int = 1 << 16  # updating all of so few costs less than finding the rows
    message_elements: int = 1 << 16  # gradients that repay a message of their own between workers
    hoisted_cycles: int = 4  # a function this slow costs more than a trip through memory
    hoisted_repeats: int = 4  # one tile shares it among fewer results anyway
    mean_guess_parts: int = 16  # a guess from one part costs little, and an outlier moves it little

    # Winograd's method
    winograd_element_cost: int = 30  # products that take as long as one transformed element does
    winograd_least_gain: float = 1.3  # a smaller gain is within the error of the estimate

    # Lanes
    well_filled: float = 0.85  # rows that fill this much of their vectors count as filling them
    counted_vectors: int = 6  # of rows; beyond them, one that is padding costs little
    memory_cycles: float = 2  # to move a vector between the core and the second cache
    scalar_store_cycles: float = 1  # single numbers have addresses of their own to work out
    repacking_cycles: float = 8  # to read a vector, transpose it with its square, and write it
    gathered_lane_cycles: float = 1.5  # a gather reads its lanes one by one
    joining_cycles: float = 1.5  # for each sum along the lanes, as a tile adds them up together
    tile_side: int = 4  # about so many points of a tile share each operand
    summed_lanes_factor: float = 1.25  # such a sum loads more, and nothing fuses with it
    guarded_lanes_factor: float = 1.3  # lanes that differ in their windows' ends need masks
    other_lanes_factor: float = 1.05  # the estimates are least sure for lanes other than rows
    lone_vector_factor: float = 1.4  # in a scan, one vector of rows shares no weight and no thread
    stray_rows_factor: int = (
        16  # a scan's kernels that matter so much less must not decide its rows
    )
    panel_width: int = 256  # a matrix this wide lies as panels of one vector's width
    panel_height: int = 32  # unless those would be too short for prefetching
    parted_terms: int = 16  # a shorter sum does not repay the pass that puts its phases in order
    most_sweeps: int = 10  # of the search for all equations' lanes; more hardly gain

    # Pieces of a long sum
    pieces: int = 32  # enough for many threads, and few enough to add up quickly
    piece_terms: int = 1024  # a shorter piece does not repay its trip through memory
    most_results: int = 32768  # so many still fit one task, which then reads its operands once
    much_work: int = 1 << 16  # terms of all results that are worth many threads

    # Legs of a long sum
    leg_terms: int = 128  # so many equal terms drift by about two parts in a million
    product_leg_terms: int = 512  # products are quick, so shorter legs would cost over 1%

    # Fusion and scans
    kernel_nodes: int = 2000  # LLVM's time grows faster than a kernel does
    transposing_kernel_nodes: int = 80  # a kernel that transposes is unrolled once for each lane
    sibling_sums: int = 4  # more sums in one kernel leave too few registers for a tile
    sunk_elements: int = 2048  # a tensor with fewer for each step is quick to keep and read again
    sunk_terms: int = 8  # a part of a sum with fewer would be nearly as large as its terms
    longest_ring: int = 256  # a ring of more steps might well be longer than the sequence

    # Stretches of a long run
    long_run_bytes: int = 1 << 26  # less is not worth a second program
    recomputed_steps: int = (
        1024  # a shorter run would rather keep its steps than compute them again
    )
    recomputed_bytes: int = 1 << 31  # unless they take this much
    most_recomputation: int = 3  # with more sweeps than a gradient has, it grows quadratically
    fewest_stretches: int = 4  # with fewer, each would be much of the whole
    shortest_stretch: int = 16  # a shorter one is mostly edges
    stretch_bytes: int = (
        1 << 24
    )  # of one example; a larger stretch is far outside the caches anyway
    stretched_stream_elements: int = 1 << 14  # with fewer for each step, a piece is long enough
    longest_edge: int = 1 << 14  # a stretch that holds a longer delay would save little

    # Events
    event_neurons: int = 64  # fewer that share a source do not repay the flags
    event_sources: int = 32  # nor does a shorter sum
    event_cycles: int = 20  # that a tile takes to find an event
    busy_share: float = 0.15  # with more events, a tile that shares its weights is quicker
    event_edges: int = 1 << 12  # so few take no time in either way
    event_fan_in: int = (
        4  # for each row in a vector; with fewer edges the neurons are most of the work
    )
    busy_edges_share: float = 0.7  # over the rows in a vector, which the plain sum takes at once
    most_spread_terms: int = 1 << 16  # a spread sum has no legs, so a longer one might drift
    part_edges: int = 1 << 20  # the few of so many that a step visits are worth a thread
    prefetched_elements: int = 1 << 18  # a smaller tensor stays in the second cache
    prefetched_steps: int = 6  # their events take longer than a trip to the main memory
    walked_words: int = 8  # of flags; with more, it pays to find first which of them have any set
    marked_flags: int = 1024  # looking at so many costs about as much as looking at all marks
    least_marks: int = 24  # with fewer, most are set or the flags are few
    assumed_activity: float = 0.003  # the share of sources with an event, for sharing out work
    listed_events: int = (
        1 << 22
    )  # the room in a run's lists, of which only the used part is touched

    # Tiles and unrolling
    accumulator_latency: int = 4  # cycles before a sum can be added to again
    latency_margin: float = 1.15  # a tile that only just hides that wait stalls at any delay
    unshared_latency: float = 1.6  # with no operand to share, memory is the limit before that wait
    product_cycles: float = 0.6  # a fused product and sum, with its share of a tile's loads
    most_temporaries: int = 3  # a longer term uses the same few registers again
    step_vector_waste: float = 0.1  # for each further vector of steps, which a short run lacks
    variant_penalty: float = 0.01  # each shape of tile is more code, so of equals the fewer win
    point_penalty: float = 0.001  # likewise for each point of a tile
    load_cycles: float = 0.1  # what a load or a loop's own instruction takes from the arithmetic
    fringe_penalty: float = 0.04  # a tile across the end of a window takes some terms with masks
    stream_bytes: int = 1024  # points so far apart are separate streams to the prefetcher
    streamed_bytes_per_cycle: int = 32  # of weights that come in order from the second cache
    sharing_rows: int = 3  # with fewer, any tile waits for its weights, and a wide one least
    foreseen_bytes: int = 4096  # along a longer run, the prefetcher soon gets ahead by itself
    free_streams: int = 8  # it follows so many well
    stream_penalty: float = 0.02  # for each further one
    addressed_points: int = 8  # so many points can each have a register for their own address
    long_code_cycles: int = 200  # beside a vector that takes longer, a second one gains nothing
    overlapped_terms: int = 16  # a processor overlaps reductions this short by itself
    unrolled_rounds: int = 11  # a longer loop loses little to its own instructions
    unrolled_nodes: int = 300  # a larger body costs more to compile than unrolling saves
    long_body_lines: int = 80  # in a longer loop, LLVM's search for cheap addresses saves nothing
    long_block_lines: int = 200  # a long text gets a branch so often, as LLVM is slow on long runs
    long_text_lines: int = 8000  # LLVM's careful mode is quadratic, so more get its quick mode

    # Blocks and chunks
    assumed_rows: int = 256  # kernels for larger batches are no different
    assumed_steps: int = 64  # a kernel is shaped for a typical sequence, and works for any
    assumed_threads: int = 2  # for choosing chunks, which all counts of threads must share
    cache_share: float = 0.6  # of each cache, since other data and conflicts take the rest
    near_bytes_per_stall: int = 200  # from the second cache, that hold up arithmetic for a cycle
    far_bytes_per_stall: int = 4  # likewise from beyond the second cache
    near_bytes_per_cycle: int = 14  # the most that the second cache can give
    run_start_bytes: int = 256  # a run of memory costs so many more, until prefetching finds it
    overflowing_reuse: float = 0.125  # of an operand too large for the first cache, little stays
    block_cycles: int = 30  # to enter a block's loops, so that of equals the larger block wins
    chunk_terms: range = range(96, 8193)  # fewer do not repay a chunk, and more leave the cache
    chunk_cycles: int = 25  # to leave a tile and take it up again
    long_tail_cycles: int = 200  # more work after a tile's sums gets its own loop, to save code
    scratch_bytes: int = 160 * 1024  # partial sums lie on a thread's stack

    # Threads
    task_cycles: int = 2000  # a shorter task is mostly the cost of starting it
    tasks_per_thread: int = 4  # so that a slow thread's work can be taken by the others
    scan_rows: int = 4  # that a thread takes through all steps, where rows are not in the lanes
    few_row_blocks: int = 2  # a kernel is to have enough tasks even on a batch this small
    few_steps: int = 16  # likewise on a sequence this short
    part_cycles: int = 3000  # handing less work to another core costs more than it saves
    shared_run_cycles: int = 100_000  # a shorter run loses more to moving data between caches
    shared_scan_factor: int = 2  # a scan by rows moves less of it, so its cycles count for more
    borrowed_bytes: int = 1 << 17  # copying a smaller input is as quick as pointing kernels at it
    stolen_cycles: int = 100_000  # a thread's share is cut up only into parts this long
    parts_per_thread: int = 8  # more parts even out the threads no better

    # Leaps of a scan
    shortest_leap: int = 4  # fewer steps do not repay loading a part's state
    longest_leap: int = 32  # more gain little, and make the rings longer
    part_neurons: int = 1024  # so many for a leap are worth a thread
    neuron_floats: int = 5  # that a step of a simple spiking neuron touches
    most_parts: int = 16  # for the cache's sake; each makes the tables of edges longer

    # GPUs
    gpu_busy_threads: int = 1 << 16  # about what it takes to keep a large GPU busy
    gpu_few_rows: int = 8  # a block of so many fills the least that a GPU reads from memory
    gpu_many_terms: int = 8192  # a longer sum is too much for one block of threads
    gpu_piece_terms: int = 1024  # a shorter piece does not repay its trip through memory
    gpu_pieces: int = 256  # one block of threads then adds them up
    gpu_thread_terms: int = 8  # terms that make one more thread worth its while
    gpu_tile_extent: int = 8  # a tile with a shorter side saves few reads
    gpu_tile_fill: float = 0.75  # a tile grows only if this much of its side is then in use
    gpu_tile_doublings: int = 3  # of a thread's results along each side; more take many registers
    gpu_round_terms: int = 4  # a round of fewer loses much to the loop's own instructions
    gpu_many_rows: int = 512  # from so many on, blocks that each take a row must take turns
    gpu_scan_terms: int = 1 << 18  # one block takes longer for more than a few launches would
    gpu_many_rows_terms: int = 1 << 16  # with many rows, tiles that share weights win sooner
    gpu_state_bytes: int = 40 << 10  # a block has 48 KiB, and its teams need some
    gpu_few_results: int = 8192  # tiles of a long sum with no more would leave most of a GPU idle
    gpu_unrolled_nodes: int = 2400  # more work in one thread would not fit its registers


THRESHOLDS = Thresholds()


def assumed_extent(extent: Extent, rows: int | None = None) -> int:
    """What the compiler takes an extent to be when it shapes a kernel."""
    if isinstance(extent, Size):
        return (
            (rows or THRESHOLDS.assumed_rows) if extent is Size.ROWS else THRESHOLDS.assumed_steps
        )
    return extent
