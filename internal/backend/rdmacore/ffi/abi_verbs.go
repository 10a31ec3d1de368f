package ffi

import "structs"

// This file mirrors <infiniband/verbs.h>. The package comment has the rules.

// A Device is a struct ibv_device, an entry in the list of devices.
type Device struct {
	_    structs.HostLayout
	_    [24]byte
	Name [64]byte `c:"name"`
	Node [64]byte `c:"dev_name"`
}

// A Context is a struct ibv_context, an open device. It holds the addresses of
// the data path's functions, which libibverbs does not export.
type Context struct {
	_           structs.HostLayout
	Device      *Device `c:"device"`
	_           [7]uintptr
	AllocMW     uintptr `c:"ops.alloc_mw"`
	BindMW      uintptr `c:"ops.bind_mw"`
	DeallocMW   uintptr `c:"ops.dealloc_mw"`
	_           uintptr
	PollCQ      uintptr `c:"ops.poll_cq"`
	ReqNotifyCQ uintptr `c:"ops.req_notify_cq"`
	_           [12]uintptr
	PostSend    uintptr `c:"ops.post_send"`
	PostRecv    uintptr `c:"ops.post_recv"`
	_           [5]uintptr
	CmdFD       int32 `c:"cmd_fd"`
	AsyncFD     int32 `c:"async_fd"`
	CompVectors int32 `c:"num_comp_vectors"`
}

// A DeviceAttr is a struct ibv_device_attr, which holds a device's limits.
type DeviceAttr struct {
	_            structs.HostLayout
	_            [12]uint64
	Vendor       uint32 `c:"vendor_id"`
	Part         uint32 `c:"vendor_part_id"`
	_            [2]uint32
	MaxWR        int32 `c:"max_qp_wr"`
	_            uint32
	MaxSGE       int32 `c:"max_sge"`
	MaxReadSGE   int32 `c:"max_sge_rd"`
	_            int32
	MaxCQE       int32 `c:"max_cqe"`
	_            [2]int32
	MaxResponder int32 `c:"max_qp_rd_atom"`
	_            [2]int32
	MaxInitiator int32 `c:"max_qp_init_rd_atom"`
	_            [67]byte
	NumPorts     uint8 `c:"phys_port_cnt"`
}

// A PortAttr is a struct ibv_port_attr.
type PortAttr struct {
	_          structs.HostLayout
	_          [2]uint32
	ActiveMTU  uint32 `c:"active_mtu"`
	NumGIDs    int32  `c:"gid_tbl_len"`
	_          uint32
	MaxMessage uint32 `c:"max_msg_sz"`
	_          [10]byte
	LID        uint16 `c:"lid"`
	_          [11]byte
	Flags      uint8   `c:"flags"`
	_          [8]byte // newer releases use four bytes more than v44's 52
}

// A GIDEntry is a struct ibv_gid_entry, an entry in a port's table of addresses.
type GIDEntry struct {
	_       structs.HostLayout
	_       [0]uint64
	GID     [16]byte `c:"gid"`
	Index   uint32   `c:"gid_index"`
	Port    uint32   `c:"port_num"`
	Type    uint32   `c:"gid_type"`
	IfIndex uint32   `c:"ndev_ifindex"`
}

// A CompChannel is a struct ibv_comp_channel. Its descriptor becomes readable
// when an armed completion queue gets a completion.
type CompChannel struct {
	_  structs.HostLayout
	_  uintptr
	FD int32 `c:"fd"`
}

// An MR is a struct ibv_mr, a registered memory region.
type MR struct {
	_         structs.HostLayout
	_         [36]byte
	LocalKey  uint32 `c:"lkey"`
	RemoteKey uint32 `c:"rkey"`
}

// An MW is a struct ibv_mw, a memory window.
type MW struct {
	_         structs.HostLayout
	_         [2]uintptr
	RemoteKey uint32 `c:"rkey"`
}

// An MWBind is a struct ibv_mw_bind, which gives a window its bytes and its rights.
type MWBind struct {
	_      structs.HostLayout
	_      uint64
	Flags  uint32  `c:"send_flags"`
	MR     *MR     `c:"bind_info.mr"`
	Addr   uintptr `c:"bind_info.addr"`
	Length uint64  `c:"bind_info.length"`
	Access uint32  `c:"bind_info.mw_access_flags"`
}

// A QP is a struct ibv_qp, a queue pair.
type QP struct {
	_   structs.HostLayout
	_   [52]byte
	Num uint32 `c:"qp_num"`
}

// An SGE is a struct ibv_sge, one buffer in a scatter/gather list.
type SGE struct {
	_      structs.HostLayout
	Addr   uintptr `c:"addr"`
	Length uint32  `c:"length"`
	Key    uint32  `c:"lkey"`
}

// A SendWR is a struct ibv_send_wr, a work request for the send queue.
type SendWR struct {
	_       structs.HostLayout
	ID      uint64  `c:"wr_id"`
	Next    uintptr `c:"next"`
	SGEs    uintptr `c:"sg_list"`
	NumSGEs int32   `c:"num_sge"`
	Opcode  uint32  `c:"opcode"`
	Flags   uint32  `c:"send_flags"`
	Imm     uint32  `c:"imm_data"`
	Remote  uint64  `c:"wr.rdma.remote_addr,wr.ud.ah"`
	Key     uint32  `c:"wr.rdma.rkey,wr.ud.remote_qpn"`
	QKey    uint32  `c:"wr.ud.remote_qkey"`
	_       [72]byte
}

// A RecvWR is a struct ibv_recv_wr, a work request for the receive queue.
type RecvWR struct {
	_       structs.HostLayout
	ID      uint64  `c:"wr_id"`
	Next    uintptr `c:"next"`
	SGEs    uintptr `c:"sg_list"`
	NumSGEs int32   `c:"num_sge"`
}

// A WC is a struct ibv_wc, a work completion.
type WC struct {
	_         structs.HostLayout
	ID        uint64 `c:"wr_id"`
	Status    uint32 `c:"status"`
	Opcode    uint32 `c:"opcode"`
	VendorErr uint32 `c:"vendor_err"`
	Length    uint32 `c:"byte_len"`
	Imm       uint32 `c:"imm_data,invalidated_rkey"`
	_         uint32
	SourceQP  uint32 `c:"src_qp"`
	Flags     uint32 `c:"wc_flags"`
	_         uint16
	SourceLID uint16 `c:"slid"`
	SL        uint8  `c:"sl"`
}

// A QPInitAttr is a struct ibv_qp_init_attr, which describes a new queue pair.
type QPInitAttr struct {
	_         structs.HostLayout
	_         uintptr
	SendCQ    uintptr `c:"send_cq"`
	RecvCQ    uintptr `c:"recv_cq"`
	_         uintptr
	SendDepth uint32 `c:"cap.max_send_wr"`
	RecvDepth uint32 `c:"cap.max_recv_wr"`
	SendSGEs  uint32 `c:"cap.max_send_sge"`
	RecvSGEs  uint32 `c:"cap.max_recv_sge"`
	Inline    uint32 `c:"cap.max_inline_data"`
	Type      uint32 `c:"qp_type"`
	_         int32
}

// An AHAttr is a struct ibv_ah_attr, which says how packets reach a peer.
type AHAttr struct {
	_            structs.HostLayout
	_            [0]uint64
	DGID         [16]byte `c:"grh.dgid"`
	FlowLabel    uint32   `c:"grh.flow_label"`
	SGIDIndex    uint8    `c:"grh.sgid_index"`
	HopLimit     uint8    `c:"grh.hop_limit"`
	TrafficClass uint8    `c:"grh.traffic_class"`
	_            uint8
	DLID         uint16 `c:"dlid"`
	SL           uint8  `c:"sl"`
	_            uint8
	Rate         uint8 `c:"static_rate"`
	Global       uint8 `c:"is_global"`
	Port         uint8 `c:"port_num"`
}

// A QPAttr is a struct ibv_qp_attr, which describes a change to a queue pair.
type QPAttr struct {
	_              structs.HostLayout
	State          uint32 `c:"qp_state"`
	_              uint32
	MTU            uint32 `c:"path_mtu"`
	_              [2]uint32
	RecvPSN        uint32 `c:"rq_psn"`
	SendPSN        uint32 `c:"sq_psn"`
	DestQP         uint32 `c:"dest_qp_num"`
	_              [6]uint32
	AH             AHAttr `c:"ah_attr"`
	_              [38]byte
	InitiatorDepth uint8 `c:"max_rd_atomic"`
	ResponderDepth uint8 `c:"max_dest_rd_atomic"`
	RNRDelay       uint8 `c:"min_rnr_timer"`
	Port           uint8 `c:"port_num"`
	Timeout        uint8 `c:"timeout"`
	Retries        uint8 `c:"retry_cnt"`
	RNRRetries     uint8 `c:"rnr_retry"`
	_              [11]byte
}

// An AsyncEvent is a struct ibv_async_event, an event of a device or a queue.
type AsyncEvent struct {
	_       structs.HostLayout
	Element uintptr `c:"element.qp,element.cq"`
	Type    uint32  `c:"event_type"`
}

// PortRequiresGRH is the flag of a PortAttr whose packets must all have a global
// route header.
const PortRequiresGRH = 1 // IBV_QPF_GRH_REQUIRED

// The types of a GIDEntry. RoCEv2 is RoCE over UDP.
const (
	GIDInfiniBand = 0 // IBV_GID_TYPE_IB
	GIDRoCEv2     = 2 // IBV_GID_TYPE_ROCE_V2
)

// WindowType1 is the type of a memory window that belongs to no queue pair.
const WindowType1 = 1 // IBV_MW_TYPE_1

// The access rights of a memory region.
const (
	AccessLocalWrite  = 1  // IBV_ACCESS_LOCAL_WRITE
	AccessRemoteWrite = 2  // IBV_ACCESS_REMOTE_WRITE
	AccessRemoteRead  = 4  // IBV_ACCESS_REMOTE_READ
	AccessBindWindow  = 16 // IBV_ACCESS_MW_BIND

	AccessRelaxedOrdering = 1048576 // IBV_ACCESS_RELAXED_ORDERING
)

// The types of queue pair: reliable connection and unreliable datagram.
const (
	QPTypeRC = 2 // IBV_QPT_RC
	QPTypeUD = 4 // IBV_QPT_UD
)

// The states of a queue pair. RTR is ready to receive, and RTS ready to send.
const (
	StateInit  = 1 // IBV_QPS_INIT
	StateRTR   = 2 // IBV_QPS_RTR
	StateRTS   = 3 // IBV_QPS_RTS
	StateError = 6 // IBV_QPS_ERR
)

// The bits that tell [ModifyQP] and [QueryQP] which fields of a QPAttr to use.
const (
	MaskState   = 1       // IBV_QP_STATE
	MaskAddress = 1 << 7  // IBV_QP_AV
	MaskRecvPSN = 1 << 12 // IBV_QP_RQ_PSN
	MaskSendPSN = 1 << 16 // IBV_QP_SQ_PSN
)

// The other bits that a connected queue pair needs for the states Init, RTR and RTS.
const (
	MaskInit      = 0x38     // IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT
	MaskResponder = 0x128100 // IBV_QP_PATH_MTU | IBV_QP_MIN_RNR_TIMER | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_DEST_QPN
	MaskRequester = 0x2e00   // IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC
)

// The opcodes of a SendWR.
const (
	WRWrite    = 0 // IBV_WR_RDMA_WRITE
	WRWriteImm = 1 // IBV_WR_RDMA_WRITE_WITH_IMM
	WRSend     = 2 // IBV_WR_SEND
	WRSendImm  = 3 // IBV_WR_SEND_WITH_IMM
	WRRead     = 4 // IBV_WR_RDMA_READ
)

// The flags of a SendWR.
const (
	SendSignaled = 2 // IBV_SEND_SIGNALED
	SendInline   = 8 // IBV_SEND_INLINE
)

// WCRecvWriteImm is the opcode of a WC for a Write with immediate data.
const WCRecvWriteImm = 129 // IBV_WC_RECV_RDMA_WITH_IMM

// The flags of a WC.
const (
	WCHasGRH        = 1 // IBV_WC_GRH
	WCHasImm        = 2 // IBV_WC_WITH_IMM
	WCHasInvalidate = 8 // IBV_WC_WITH_INV
)

// The statuses of a WC.
const (
	WCSuccess          = 0  // IBV_WC_SUCCESS
	WCLocalLength      = 1  // IBV_WC_LOC_LEN_ERR
	WCLocalOperation   = 2  // IBV_WC_LOC_QP_OP_ERR
	WCLocalProtection  = 4  // IBV_WC_LOC_PROT_ERR
	WCFlushed          = 5  // IBV_WC_WR_FLUSH_ERR
	WCBindError        = 6  // IBV_WC_MW_BIND_ERR
	WCBadResponse      = 7  // IBV_WC_BAD_RESP_ERR
	WCLocalAccess      = 8  // IBV_WC_LOC_ACCESS_ERR
	WCInvalidRequest   = 9  // IBV_WC_REM_INV_REQ_ERR
	WCRemoteAccess     = 10 // IBV_WC_REM_ACCESS_ERR
	WCRemoteOperation  = 11 // IBV_WC_REM_OP_ERR
	WCRetriesExceeded  = 12 // IBV_WC_RETRY_EXC_ERR
	WCReceiverNotReady = 13 // IBV_WC_RNR_RETRY_EXC_ERR
	WCInvalidRead      = 15 // IBV_WC_REM_INV_RD_REQ_ERR
	WCRemoteAbort      = 16 // IBV_WC_REM_ABORT_ERR
	WCFatal            = 19 // IBV_WC_FATAL_ERR
	WCResponseTimeout  = 20 // IBV_WC_RESP_TIMEOUT_ERR
)

// The types of AsyncEvent.
const (
	AsyncCQError       = 0  // IBV_EVENT_CQ_ERR
	AsyncQPFatal       = 1  // IBV_EVENT_QP_FATAL
	AsyncRequestError  = 2  // IBV_EVENT_QP_REQ_ERR
	AsyncAccessError   = 3  // IBV_EVENT_QP_ACCESS_ERR
	AsyncCommEstablish = 4  // IBV_EVENT_COMM_EST
	AsyncDeviceFatal   = 8  // IBV_EVENT_DEVICE_FATAL
	AsyncPortActive    = 9  // IBV_EVENT_PORT_ACTIVE
	AsyncPortError     = 10 // IBV_EVENT_PORT_ERR
	AsyncLIDChange     = 11 // IBV_EVENT_LID_CHANGE
	AsyncPKeyChange    = 12 // IBV_EVENT_PKEY_CHANGE
	AsyncSMChange      = 13 // IBV_EVENT_SM_CHANGE
	AsyncReregister    = 17 // IBV_EVENT_CLIENT_REREGISTER
	AsyncGIDChange     = 18 // IBV_EVENT_GID_CHANGE
)
